use plait_proto::lock::Mode;

use super::*;

const A: SessionId = SessionId(1);
const B: SessionId = SessionId(2);
const C: SessionId = SessionId(3);
const WAIT: Option<WaitId> = Some(WaitId(1));

fn bytes(first: u64, last: u64, mode: Option<Mode>) -> Lock {
    Lock { ino: Ino(7), family: Family::Fcntl, owner: Owner(1), pid: 42, first, last, mode }
}

fn write(first: u64, last: u64) -> Lock {
    bytes(first, last, Some(Mode::Exclusive))
}

fn flock(mode: Mode) -> Lock {
    Lock { family: Family::Flock, ..bytes(0, u64::MAX, Some(mode)) }
}

fn set(locks: &mut Locks, who: SessionId, lock: Lock, wait: Option<WaitId>) -> FsResult<Verdict> {
    locks.set(who, &lock, wait, Instant::now())
}

#[test]
fn unlocking_the_middle_frees_just_that() {
    let locks = &mut Locks::default();
    set(locks, A, write(0, 99), None).unwrap();
    assert_eq!(set(locks, B, write(45, 50), WAIT), Ok(Verdict::Waiting));
    set(locks, A, bytes(40, 59, None), None).unwrap();
    assert_eq!(locks.take_finished(), [((B, WaitId(1)), Ok(()))]);
    assert_eq!(set(locks, B, write(59, 60), None), Err(FsError::WouldBlock));
    let found = locks.test(B, &write(55, 70)).unwrap();
    assert_eq!((found.first, found.last, found.pid), (60, 99, 0));
}

#[test]
fn a_circle_of_three_is_a_deadlock() {
    let locks = &mut Locks::default();
    for (who, byte) in [(A, 0), (B, 1), (C, 2)] {
        set(locks, who, write(byte, byte), None).unwrap();
    }
    assert_eq!(set(locks, A, write(1, 1), WAIT), Ok(Verdict::Waiting));
    assert_eq!(set(locks, B, write(2, 2), WAIT), Ok(Verdict::Waiting));
    assert_eq!(set(locks, C, write(0, 0), WAIT), Err(FsError::Deadlock));
    locks.cancel(B, WAIT, &FsError::Interrupted);
    assert_eq!(locks.take_finished(), [((B, WaitId(1)), Err(FsError::Interrupted))]);
    assert_eq!(set(locks, C, write(0, 0), WAIT), Ok(Verdict::Waiting));
}

#[test]
fn two_flock_upgrades_do_not_wait_for_each_other() {
    let locks = &mut Locks::default();
    set(locks, A, flock(Mode::Shared), None).unwrap();
    set(locks, B, flock(Mode::Shared), None).unwrap();
    assert_eq!(set(locks, C, write(0, 9), None), Ok(Verdict::Done), "another family");
    assert_eq!(set(locks, A, flock(Mode::Exclusive), WAIT), Ok(Verdict::Waiting));
    assert_eq!(set(locks, B, flock(Mode::Exclusive), WAIT), Ok(Verdict::Done));
}

#[test]
fn a_flock_that_may_be_closing_is_waited_for_briefly() {
    let (mut locks, now) = (Locks::default(), Instant::now());
    let lock = flock(Mode::Exclusive);
    locks.set(A, &lock, None, now).unwrap();
    locks.closing(A, lock.ino, lock.owner, now);
    assert_eq!(locks.set(B, &lock, None, now), Ok(Verdict::Closing));
    assert_eq!(locks.set(B, &lock, None, now + CLOSING_GRACE), Err(FsError::WouldBlock));
}

#[test]
fn the_end_of_a_session_frees_its_locks_and_leaves_nothing() {
    let locks = &mut Locks::default();
    set(locks, A, write(0, 9), None).unwrap();
    set(locks, B, write(0, 9), WAIT).unwrap();
    locks.end_session(A);
    assert_eq!(locks.take_finished(), [((B, WaitId(1)), Ok(()))]);
    locks.end_session(B);
    assert!(locks.files.is_empty() && locks.waiting.is_empty() && locks.load.is_empty());
}
