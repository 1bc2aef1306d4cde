//! Who may send how much: a credit is a receive buffer that the other end has set aside.
//!
//! Every SEND costs a credit and carries a [`Note`]. Data never takes the last credit, which is
//! kept for a bare note that grants some, so the two ends can never both be left with nothing.

/// What an idle connection holds. With fewer than three, bare notes would answer each other for
/// ever.
pub(super) const MIN_WINDOW: u16 = 4;
/// 288 KiB in flight, many round trips' worth.
pub(super) const MAX_WINDOW: u16 = 64;

/// The immediate data of a SEND.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Note {
    /// New credits for the receiver of the note.
    grant: u8,
    /// Credits that the sender gives up for good.
    pub(super) release: u8,
    /// The sender has run out.
    wants_more: bool,
}

impl Note {
    pub(super) fn to_bytes(self) -> [u8; 4] {
        [self.grant, self.release, self.wants_more.into(), 0]
    }

    pub(super) fn from_bytes([grant, release, flags, _]: [u8; 4]) -> Self {
        Self { grant, release, wants_more: flags & 1 != 0 }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Credits {
    /// Ours to spend.
    held: u16,
    /// Receive buffers set aside for the peer: those granted, those unread, and those owed.
    window: u16,
    granted: u16,
    unread: u16,
}

impl Credits {
    pub(super) fn new() -> Self {
        Self { held: MIN_WINDOW, window: MIN_WINDOW, granted: MIN_WINDOW, unread: 0 }
    }

    pub(super) fn window(&self) -> u16 {
        self.window
    }

    pub(super) fn may_send_data(&self) -> bool {
        self.held > 1
    }

    /// Whether the next SEND of data is the last that is paid for.
    pub(super) fn is_running_out(&self) -> bool {
        self.held == 2
    }

    /// Whether the peer is short of credits that no data is about to bring it.
    pub(super) fn must_send_note(&self) -> bool {
        self.held > 0 && self.owed() > 0 && self.granted <= self.window / 2
    }

    /// Pays for a SEND of data. A `quiet` sender gives back what an idle one does not need.
    pub(super) fn spend_on_data(&mut self, quiet: bool) -> Note {
        let release = if quiet { self.held.saturating_sub(MIN_WINDOW) } else { 0 };
        self.held -= release;
        Note { release: release as u8, wants_more: self.is_running_out(), ..self.spend() }
    }

    /// Pays for a bare note.
    pub(super) fn spend(&mut self) -> Note {
        let grant = self.owed();
        self.held -= 1;
        self.granted += grant;
        Note { grant: grant as u8, ..Note::default() }
    }

    /// Takes in a SEND. Returns how many more buffers the peer could use, or `None` if it cheats.
    pub(super) fn receive(&mut self, note: Note, has_data: bool) -> Option<u16> {
        let release = u16::from(note.release);
        let granted = self.granted.checked_sub(1 + release)?;
        let window = Some(self.window - release).filter(|window| *window >= MIN_WINDOW)?;
        let held = Some(self.held + u16::from(note.grant)).filter(|held| *held <= MAX_WINDOW)?;
        *self = Self { held, window, granted, unread: self.unread + u16::from(has_data) };
        Some(if note.wants_more { window.min(MAX_WINDOW - window) } else { 0 })
    }

    pub(super) fn widen(&mut self, buffers: u16) {
        self.window += buffers;
    }

    /// The reader has caught up to within this many buffers' worth.
    pub(super) fn read_all_but(&mut self, buffers: usize) {
        self.unread = usize::from(self.unread).min(buffers) as u16;
    }

    fn owed(&self) -> u16 {
        self.window - self.granted - self.unread
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    struct End {
        credits: Credits,
        to_send: u32,
        arriving: VecDeque<(Note, bool)>,
    }

    /// Runs one step of one end, and says whether anything happened.
    fn step(ends: &mut [End; 2], who: usize, action: u8) -> bool {
        let [a, b] = ends;
        let (this, other) = if who == 0 { (a, b) } else { (b, a) };
        match action {
            0 | 1 if this.to_send > 0 && this.credits.may_send_data() => {
                this.to_send -= 1;
                other.arriving.push_back((this.credits.spend_on_data(action == 1), true));
            }
            2 if this.credits.must_send_note() => {
                other.arriving.push_back((this.credits.spend(), false));
            }
            3 | 4 if !this.arriving.is_empty() => {
                let (note, has_data) = this.arriving.pop_front().unwrap();
                let wanted = this.credits.receive(note, has_data).expect("an honest peer");
                this.credits.widen(if action == 4 { wanted } else { 0 });
            }
            5 if this.credits.unread > 0 => this.credits.read_all_but(0),
            _ => return false,
        }
        let needed = usize::from(this.credits.held) + other.arriving.len();
        assert!(needed <= usize::from(other.credits.window), "a SEND could find no buffer");
        true
    }

    proptest! {
        #[test]
        fn all_data_gets_through_and_then_the_link_falls_silent(
            to_send in [0..200u32, 0..200u32],
            steps in prop::collection::vec((0..2usize, 0..6u8), 0..2000),
        ) {
            let end = |to_send| End { credits: Credits::new(), to_send, arriving: VecDeque::new() };
            let mut ends = to_send.map(end);
            for (who, action) in steps {
                step(&mut ends, who, action);
            }
            let mut round = || {
                let all = [0, 1].into_iter().flat_map(|who| [0, 2, 3, 5].map(|act| (who, act)));
                all.filter(|&(who, action)| step(&mut ends, who, action)).count()
            };
            prop_assert!((0..5000).any(|_| round() == 0), "notes answer each other for ever");
            prop_assert_eq!(ends.map(|end| end.to_send), [0, 0]);
        }
    }

    #[test]
    fn a_busy_peer_gets_more_and_a_quiet_one_gives_it_back() {
        let end = |to_send| End { credits: Credits::new(), to_send, arriving: VecDeque::new() };
        let mut ends = [end(1000), end(0)];
        let run = |ends: &mut [End; 2], send| {
            while ends[0].to_send > 0 {
                for (who, action) in [(0, send), (1, 4), (1, 5), (1, 2), (0, 4), (0, 2)] {
                    while step(ends, who, action) {}
                }
            }
            ends[1].credits.window()
        };
        assert_eq!(run(&mut ends, 0), MAX_WINDOW);
        for _ in 0..10 {
            ends[0].to_send = 1;
            run(&mut ends, 1);
        }
        assert_eq!(ends[1].credits.window(), MIN_WINDOW);
    }

    #[test]
    fn cheating_is_noticed() {
        let mut credits = Credits::new();
        assert_eq!(credits.clone().receive(Note::from_bytes([255, 0, 0, 0]), false), None);
        assert_eq!(credits.clone().receive(Note::from_bytes([0, 1, 0, 0]), false), None);
        for _ in 0..MIN_WINDOW {
            assert_eq!(credits.receive(Note::default(), true), Some(0));
        }
        assert_eq!(credits.receive(Note::default(), true), None);
    }
}
