//! Answers the calls that take, free and look for locks.

use std::time::Duration;

use plait_net::Request;
use plait_proto::FsError;
use plait_proto::lock::Lock;
use plait_proto::mds::{SetLock, TestLock};

use super::{CLOSING_GRACE, Verdict};
use crate::request::{Context, Step, Stop};
use crate::state::Mds;

/// How often a lock that is about to be released is tried again.
const CLOSING_POLL: Duration = Duration::from_millis(1);

impl Context<'_> {
    /// A request waits for one grace at most, however many descriptors the holder goes on to close.
    fn await_release(&self) -> Step<()> {
        let retry = Stop::Wait(Some(self.now + CLOSING_POLL));
        if self.age() < CLOSING_GRACE { Err(retry) } else { Ok(()) }
    }

    pub(crate) fn test_lock(&self, TestLock(lock): &TestLock) -> Step<Option<Lock>> {
        if self.mds.locks.is_closing(self.session, lock, self.now) {
            self.await_release()?;
        }
        Ok(self.mds.locks.test(self.session, lock))
    }
}

impl Mds {
    /// A request that must wait is parked with the lock table, which answers it later.
    pub(crate) async fn set_lock(&self, request: Request) {
        let call: SetLock = match request.decode() {
            Ok(call) => call,
            Err(error) => return request.fail(error),
        };
        let connection = request.connection().clone();
        let mut request = Some(request);
        let attempt = |cx: &mut Context| {
            let mut finished = Vec::new();
            let verdict = self.locks.set(cx.session, &call, &mut request, cx.now, &mut finished);
            cx.answer_waits(finished);
            match verdict? {
                Verdict::Done | Verdict::Waiting => Ok(cx.sessions.pass.epoch),
                Verdict::Closing => cx.await_release().and(Err(FsError::WouldBlock.into())),
            }
        };
        let result = self.run(&connection, attempt).await;
        if let Some(request) = request {
            request.reply::<SetLock>(result);
        }
    }
}
