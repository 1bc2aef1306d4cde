use proptest::prelude::*;

use super::*;

const FILE: Ino = Ino(7);
const OTHER: Ino = Ino(8);
const A: SessionId = SessionId(1);
const B: SessionId = SessionId(2);
const C: SessionId = SessionId(3);

impl LeasesOf for Leases {
    fn leases(&mut self, _: Ino) -> &mut Leases {
        self
    }
}

fn holding(ino: Ino, stamp: u64, lease: Option<Lease>, open: Use) -> Holding {
    Holding { ino, stamp: Stamp(stamp), lease, open, lost_writes: false, abandoned_writes: false }
}

/// Asks once, and queues if it must.
fn ask(leases: &mut Leases, claim: &mut Claim, who: SessionId, needs: &[(Ino, Need)]) -> bool {
    let admitted = claim.admit(leases, who, needs.iter().copied(), Instant::now()).is_ok();
    if admitted {
        claim.leave(leases)
    } else {
        claim.wait(leases)
    }
    admitted
}

#[test]
fn a_change_recalls_everyone_but_the_changer_once() {
    let mut leases = Leases::new(Budget::new(100).into());
    for (who, stamp) in [(A, 1), (B, 2)] {
        assert!(leases.offer(who, FILE, Stamp(stamp), Instant::now()));
    }
    let mut claim = Claim::default();
    for _ in 0..2 {
        assert!(!ask(&mut leases, &mut claim, A, &[(FILE, Need::Change)]));
    }
    assert_eq!(leases.take_actions(), [Action::Recall(B, FILE, Stamp(2))]);
    assert!(!leases.offer(C, FILE, Stamp(3), Instant::now()), "nobody overtakes the queue");
    leases.give_back(B, &holding(FILE, 2, None, Use::Closed));
    assert_eq!(leases.take_actions(), [Action::Wake(claim.ticket)]);
    assert!(ask(&mut leases, &mut claim, A, &[(FILE, Need::Change)]));
    assert_eq!(leases.lease_of(A, FILE), Some(Lease::Read));
}

#[test]
fn the_return_of_an_earlier_grant_frees_nothing() {
    let mut leases = Leases::new(Budget::new(100).into());
    leases.grant(A, holding(FILE, 5, Some(Lease::Exclusive), Use::Writing), None);
    assert_eq!(leases.give_back(A, &holding(FILE, 4, None, Use::Closed)), None);
    assert_eq!(leases.kind(FILE), Some(Lease::Exclusive));
}

#[test]
fn a_file_is_direct_while_it_is_shared_with_a_writer() {
    let mut leases = Leases::new(Budget::new(100).into());
    leases.offer(A, FILE, Stamp(1), Instant::now());
    assert_eq!(leases.choose(B, FILE, true, Use::Writing), Lease::Exclusive);
    leases.give_back(A, &holding(FILE, 1, None, Use::Reading));
    assert_eq!(leases.choose(B, FILE, true, Use::Writing), Lease::Direct);
    leases.grant(B, holding(FILE, 2, Some(Lease::Direct), Use::Writing), None);
    assert_eq!(leases.choose(A, FILE, false, Use::Reading), Lease::Direct);
    leases.grant(A, holding(FILE, 3, Some(Lease::Direct), Use::Reading), None);
    assert_eq!(leases.take_actions(), []);
    leases.revoke(B, FILE);
    assert_eq!(leases.take_actions(), [Action::Recall(A, FILE, Stamp(3))]);
}

#[test]
fn no_lease_is_granted_while_an_abandoned_write_keeps_its_own() {
    let direct = |stamp| holding(FILE, stamp, Some(Lease::Direct), Use::Writing);
    let returned = |stamp| holding(FILE, stamp, None, Use::Writing);
    for has_restarted in [false, true] {
        let (mut leases, mut claim) = (Leases::new(Budget::new(100).into()), Claim::default());
        if has_restarted {
            leases.reclaim(A, &Holding { abandoned_writes: true, ..direct(1) });
            leases.reclaim(B, &direct(2));
        } else {
            leases.grant(A, direct(1), None);
            leases.grant(B, direct(2), None);
            assert_eq!(leases.drain(A, FILE), [(B, Stamp(2))]);
        }
        assert!(leases.is_recalled(A, FILE) && leases.is_recalled(B, FILE));
        leases.give_back(B, &returned(2));
        assert!(!ask(&mut leases, &mut claim, B, &[(FILE, Need::Grant(Lease::Direct))]));
        leases.give_back(A, &returned(1));
        assert!(ask(&mut leases, &mut claim, B, &[(FILE, Need::Grant(Lease::Direct))]));
    }
}

#[test]
fn a_lease_that_was_waited_for_lasts_a_quantum() {
    let (mut leases, now) = (Leases::new(Budget::new(100).into()), Instant::now());
    leases.grant(A, holding(FILE, 1, Some(Lease::Exclusive), Use::Writing), Some(now));
    let (mut claim, need) = (Claim::default(), [(FILE, Need::Grant(Lease::Exclusive))]);
    assert_eq!(claim.admit(&mut leases, B, need, now), Err(Blocked(Some(now + QUANTUM))));
    assert_eq!(leases.take_actions(), []);
    assert_eq!(claim.admit(&mut leases, B, need, now + QUANTUM), Err(Blocked(None)));
    assert_eq!(leases.take_actions(), [Action::Recall(A, FILE, Stamp(1))]);
}

#[test]
fn requests_run_in_order_of_arrival_across_inodes() {
    let mut leases = Leases::new(Budget::new(100).into());
    leases.offer(C, FILE, Stamp(1), Instant::now());
    let (mut first, mut second) = (Claim::default(), Claim::default());
    let both = [(FILE, Need::Change), (OTHER, Need::Change)];
    assert!(!ask(&mut leases, &mut first, A, &both));
    assert!(!ask(&mut leases, &mut second, B, &both[1..]), "it is free, but promised");
    leases.revoke(C, FILE);
    assert!(ask(&mut leases, &mut first, A, &both));
    assert!(leases.take_actions().contains(&Action::Wake(second.ticket)));
    assert!(ask(&mut leases, &mut second, B, &both[1..]));
    assert!(!leases.in_use(FILE) && !leases.in_use(OTHER));
}

#[test]
fn offers_keep_to_the_budget() {
    let mut leases = Leases::new(Budget::new(16).into());
    let mut offer = |who, ino| leases.offer(who, Ino(ino), Stamp(ino), Instant::now());
    assert!(offer(B, 100));
    assert_eq!((1..50).filter(|ino| offer(A, *ino)).count(), 8);
    assert_eq!(leases.budget.advice(), 7);
    leases.budget.end_session(B).into_iter().for_each(|ino| leases.revoke(B, ino));
    assert_eq!(
        (1..50).filter(|ino| leases.offer(A, Ino(*ino), Stamp(50), Instant::now())).count(),
        16
    );
}

#[test]
fn a_contended_inode_gets_no_offers_until_it_cools() {
    let (mut leases, now) = (Leases::new(Budget::new(100).into()), Instant::now());
    for stamp in 1..=u64::from(STRIKES) {
        assert!(leases.offer(B, FILE, Stamp(stamp), now));
        let mut claim = Claim::default();
        assert!(claim.admit(&mut leases, A, [(FILE, Need::Change)], now).is_err());
        leases.give_back(B, &holding(FILE, stamp, None, Use::Closed));
    }
    assert!(!leases.offer(B, FILE, Stamp(100), now));
    assert!(leases.offer(B, FILE, Stamp(101), now + COOL_DOWN));
}

proptest! {
    /// Clients ask at random and answer recalls late. Leases never conflict, and all are served,
    /// each only when it is woken.
    #[test]
    fn leases_never_conflict_and_nobody_starves(
        steps in prop::collection::vec((0..4u8, 1..5u64, 0..3u64, any::<bool>(), any::<usize>()), 1..200)
    ) {
        let mut leases = Leases::new(Budget::new(1000).into());
        let mut waiting = Vec::<(Claim, SessionId, Vec<(Ino, Need)>)>::new();
        let (mut recalls, mut woken) = (Vec::new(), Vec::new());
        let mut held = FxHashMap::<(Ino, SessionId), Lease>::default();
        let mut steps = steps.into_iter();
        for stamp in 1.. {
            let draining = (!recalls.is_empty() || !woken.is_empty()).then_some((3, 1, 0, false, 0));
            let Some((action, who, ino, flag, pick)) = steps.next().or(draining) else { break };
            let (who, ino) = (SessionId(who), Ino(ino));
            let lease = [Lease::Read, Lease::Exclusive, Lease::Direct][pick % 3];
            match action {
                0 if leases.offer(who, ino, Stamp(stamp), Instant::now()) => {
                    held.insert((ino, who), Lease::Read);
                }
                1 => {
                    let change = vec![(ino, Need::Change), (Ino(pick as u64 % 3), Need::Change)];
                    let needs = if flag { change } else { vec![(ino, Need::Grant(lease))] };
                    let mut claim = Claim::default();
                    claim.wait(&mut leases);
                    woken.push(claim.ticket);
                    waiting.push((claim, who, needs));
                }
                2 | 3 if !recalls.is_empty() => {
                    let (who, ino, Stamp(grant)) = recalls.swap_remove(pick % recalls.len());
                    prop_assert!(leases.give_back(who, &holding(ino, grant, None, Use::Closed)).is_some());
                    held.remove(&(ino, who));
                }
                _ => {}
            }
            let turn = woken.pop().and_then(|ticket| waiting.iter().position(|w| w.0.ticket == ticket));
            if let Some(at) = turn {
                let (claim, who, needs) = &mut waiting[at];
                if ask(&mut leases, claim, *who, needs) {
                    let (_, who, needs) = waiting.remove(at);
                    for (ino, need) in needs {
                        if let Need::Grant(lease) = need {
                            leases.grant(who, holding(ino, stamp, Some(lease), Use::Writing), None);
                            held.insert((ino, who), lease);
                        } else {
                            prop_assert!(held.keys().all(|key| key.0 != ino || key.1 == who));
                        }
                    }
                }
            }
            for action in leases.take_actions() {
                match action {
                    Action::Recall(who, ino, grant) => recalls.push((who, ino, grant)),
                    Action::Wake(ticket) => woken.push(ticket),
                }
            }
            for (first, one) in &held {
                let mut others = held.iter().filter(|(key, _)| key.0 == first.0 && *key != first);
                prop_assert!(others.all(|(_, other)| other == one && *one != Lease::Exclusive));
            }
        }
        prop_assert_eq!(waiting.len(), 0);
    }
}
