use super::*;

const A: SessionId = SessionId(1);
const B: SessionId = SessionId(2);
const C: SessionId = SessionId(3);
const WAIT: Option<WaitId> = Some(WaitId(1));

fn bytes(first: u64, last: u64, mode: Option<Mode>) -> Lock {
    let (family, scope) = (Family::Fcntl, Scope::Process);
    Lock { ino: Ino(7), family, owner: Owner(1), scope, pid: 42, first, last, mode }
}

fn write(first: u64, last: u64) -> Lock {
    bytes(first, last, Some(Mode::Exclusive))
}

fn flock(mode: Mode) -> Lock {
    Lock { family: Family::Flock, ..bytes(0, u64::MAX, Some(mode)) }
}

/// A caller is known by its session.
type Table = Locks<SessionId>;

fn set_at(
    locks: &Table,
    who: SessionId,
    call: SetLock,
    now: Instant,
) -> (FsResult<Verdict>, Finished<SessionId>) {
    let mut finished = Vec::new();
    (locks.set(who, &call, &mut Some(who), now, &mut finished), finished)
}

fn set(locks: &Table, who: SessionId, lock: Lock, wait: Option<WaitId>) -> FsResult<Verdict> {
    set_at(locks, who, SetLock { lock, wait }, Instant::now()).0
}

#[test]
fn unlocking_the_middle_frees_just_that() {
    let locks = &Table::new();
    set(locks, A, write(0, 99), None).unwrap();
    assert_eq!(set(locks, B, write(45, 50), WAIT), Ok(Verdict::Waiting));
    let unlock = SetLock { lock: bytes(40, 59, None), wait: None };
    assert_eq!(set_at(locks, A, unlock, Instant::now()), (Ok(Verdict::Done), vec![(B, Ok(()))]));
    assert_eq!(set(locks, B, write(59, 60), None), Err(FsError::WouldBlock));
    let found = locks.test(B, &write(55, 70)).unwrap();
    assert_eq!((found.first, found.last, found.pid), (60, 99, 0));
}

#[test]
fn a_circle_of_three_is_a_deadlock() {
    let locks = &Table::new();
    for (who, byte) in [(A, 0), (B, 1), (C, 2)] {
        set(locks, who, write(byte, byte), None).unwrap();
    }
    assert_eq!(set(locks, A, write(1, 1), WAIT), Ok(Verdict::Waiting));
    assert_eq!(set(locks, B, write(2, 2), WAIT), Ok(Verdict::Waiting));
    assert_eq!(set(locks, C, write(0, 0), WAIT), Err(FsError::Deadlock));
    assert_eq!(locks.cancel(B, WAIT, &FsError::Interrupted), [(B, Err(FsError::Interrupted))]);
    assert_eq!(set(locks, C, write(0, 0), WAIT), Ok(Verdict::Waiting));
}

#[test]
fn two_flock_upgrades_do_not_wait_for_each_other() {
    let locks = &Table::new();
    set(locks, A, flock(Mode::Shared), None).unwrap();
    set(locks, B, flock(Mode::Shared), None).unwrap();
    assert_eq!(set(locks, C, write(0, 9), None), Ok(Verdict::Done), "another family");
    assert_eq!(set(locks, A, flock(Mode::Exclusive), WAIT), Ok(Verdict::Waiting));
    assert_eq!(set(locks, B, flock(Mode::Exclusive), WAIT), Ok(Verdict::Done));
}

#[test]
fn a_flock_that_may_be_closing_is_waited_for_briefly() {
    let (locks, now) = (&Table::new(), Instant::now());
    let lock = flock(Mode::Exclusive);
    set(locks, A, lock, None).unwrap();
    locks.closing(A, &LockClosing { ino: lock.ino, family: lock.family, owner: lock.owner }, now);
    assert_eq!(set_at(locks, B, SetLock { lock, wait: None }, now).0, Ok(Verdict::Closing));
    assert_eq!(
        set_at(locks, B, SetLock { lock, wait: None }, now + CLOSING_GRACE).0,
        Err(FsError::WouldBlock)
    );
}

#[test]
fn the_end_of_a_session_frees_its_locks_and_leaves_nothing() {
    let locks = &Table::new();
    set(locks, A, write(0, 9), None).unwrap();
    set(locks, B, write(0, 9), WAIT).unwrap();
    assert_eq!(locks.end_session(A), [(B, Ok(()))]);
    assert_eq!(locks.end_session(B), []);
    assert!(locks.files.each().all(|files| files.is_empty()));
    assert!(locks.load.each().all(|load| load.is_empty()));
    let waits = locks.waits.lock();
    assert!(waits.by_owner.is_empty() && waits.callers.is_empty());
}

#[test]
fn of_threads_that_close_a_circle_over_files_at_once_just_one_is_refused() {
    const RING: u64 = 4;
    let file = |n| Lock { ino: Ino(n % RING), ..write(0, 0) };
    for _ in 0..200 {
        let (locks, start) = (&Table::new(), &std::sync::Barrier::new(RING as usize));
        let member = |n| {
            set(locks, SessionId(n), file(n), None).unwrap();
            start.wait();
            set(locks, SessionId(n), file(n + 1), WAIT)
        };
        let verdicts: Vec<_> = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..RING).map(|n| scope.spawn(move || member(n))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let refused = Vec::from_iter(verdicts.iter().filter(|v| **v != Ok(Verdict::Waiting)));
        assert_eq!(refused, [&Err(FsError::Deadlock)]);
    }
}
