//! Merges byte streams into one so that lines stay whole. Does no I/O and reads no clock.
//!
//! An unfinished line is normally kept until its newline arrives. Prompts, progress bars and very
//! long lines cannot wait for that, so they are written unfinished, and their source then holds
//! the floor. Others wait for it a while, and then start a new line.

use std::time::Duration;

/// The most that is kept of one source before it is written or made to wait.
const MAX_PENDING: usize = 1 << 20;
/// An unfinished line that is this old may be a prompt or a progress bar.
const SHOW_AFTER: Duration = Duration::from_millis(100);
/// How long other output waits for a line that has been written in part.
const MAX_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Merger {
    sources: Vec<Source>,
    floor: Option<Floor>,
}

#[derive(Default)]
struct Source {
    pending: Vec<u8>,
    /// How much of `pending` is whole lines. The rest is the tail.
    whole: usize,
    tail_began: Duration,
    tail_has_return: bool,
    may_prompt: bool,
    closed: bool,
}

/// The unfinished line at the end of the merged stream.
struct Floor {
    source: usize,
    kind: Kind,
    /// When another source first had to wait.
    contested: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    /// Redrawn with `\r`, maybe for hours, so nothing waits for it.
    Bar,
    /// Too long to keep, and so no bar whatever it holds.
    Long,
}

impl Source {
    /// When the tail should be written even though it has no newline.
    fn tail_due(&self) -> Option<Duration> {
        match self.pending.len() - self.whole {
            0 => None,
            length if self.closed || length >= MAX_PENDING => Some(Duration::ZERO),
            _ => (self.may_prompt || self.tail_has_return).then(|| self.tail_began + SHOW_AFTER),
        }
    }

    fn write_whole_lines(&mut self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.pending[..self.whole]);
        self.pending.drain(..self.whole);
        self.whole = 0;
    }

    /// There must be no whole lines left.
    fn write_tail(&mut self, out: &mut Vec<u8>) -> Kind {
        let kind = match self.pending.len() {
            MAX_PENDING.. => Kind::Long,
            _ if self.tail_has_return => Kind::Bar,
            _ => Kind::Text,
        };
        out.append(&mut self.pending);
        self.tail_has_return = false;
        kind
    }
}

impl Merger {
    /// Sources are numbered from 0. Those from `index` on move up.
    pub fn insert_source(&mut self, index: usize, may_prompt: bool) {
        let source = Source {
            may_prompt,
            ..Source::default()
        };
        self.sources.insert(index, source);
        if let Some(floor) = self.floor.as_mut().filter(|floor| floor.source >= index) {
            floor.source += 1;
        }
    }

    /// Removes a source if it is closed and all of it has been written. Later ones move down.
    pub fn remove_if_spent(&mut self, index: usize) -> bool {
        let source = &self.sources[index];
        let has_floor = self.floor.as_ref().is_some_and(|it| it.source == index);
        if !source.closed || !source.pending.is_empty() || has_floor {
            return false;
        }
        self.sources.remove(index);
        if let Some(floor) = self.floor.as_mut().filter(|floor| floor.source > index) {
            floor.source -= 1;
        }
        true
    }

    pub fn has_room(&self, source: usize) -> bool {
        self.sources[source].pending.len() < MAX_PENDING
    }

    pub fn push(&mut self, source: usize, bytes: &[u8], now: Duration) {
        let source = &mut self.sources[source];
        let tail_at = (bytes.iter().rposition(|&byte| byte == b'\n')).map_or(0, |at| at + 1);
        if tail_at > 0 || source.pending.len() == source.whole {
            source.whole = source.pending.len() + tail_at;
            source.tail_began = now;
            source.tail_has_return = false;
        }
        source.tail_has_return |= bytes[tail_at..].contains(&b'\r');
        source.pending.extend_from_slice(bytes);
    }

    pub fn close(&mut self, source: usize) {
        self.sources[source].closed = true;
    }

    /// Appends to `out` what may be written now. Returns how soon to call again without new input.
    pub fn drain(&mut self, now: Duration, out: &mut Vec<u8>) -> Option<Duration> {
        self.continue_floor(out);
        // Whole lines go first, so that a new holder of the floor does not keep them waiting.
        for with_tails in [false, true] {
            for index in 0..self.sources.len() {
                let source = &self.sources[index];
                let tail = (with_tails || source.closed)
                    && source.tail_due().is_some_and(|due| due <= now);
                if (source.whole > 0 || tail) && self.take_floor(index, now, out) {
                    let source = &mut self.sources[index];
                    source.write_whole_lines(out);
                    self.floor = tail.then(|| Floor {
                        source: index,
                        kind: source.write_tail(out),
                        contested: None,
                    });
                }
            }
        }
        let tails = self.sources.iter().filter_map(Source::tail_due);
        let contested = self.floor.as_ref().and_then(|floor| floor.contested);
        let next = (tails.filter(|&due| due > now)).chain(contested.map(|since| since + MAX_WAIT));
        next.min().map(|next| next.saturating_sub(now))
    }

    fn continue_floor(&mut self, out: &mut Vec<u8>) {
        let Some(floor) = &mut self.floor else { return };
        let source = &mut self.sources[floor.source];
        if source.whole > 0 {
            source.write_whole_lines(out);
            self.floor = None;
        } else if source.write_tail(out) == Kind::Bar && floor.kind == Kind::Text {
            floor.kind = Kind::Bar;
        }
    }

    /// Ends another source's unfinished line if its time is up. False if `index` has to wait.
    fn take_floor(&mut self, index: usize, now: Duration, out: &mut Vec<u8>) -> bool {
        let Some(floor) = &mut self.floor else {
            return true;
        };
        let may_go_on = floor.kind != Kind::Bar && !self.sources[floor.source].closed;
        if may_go_on && now < *floor.contested.get_or_insert(now) + MAX_WAIT {
            return false;
        }
        // Bars of several ranks share one row instead of scrolling the screen.
        let source = &self.sources[index];
        let redraws = source.whole == 0 && source.tail_has_return;
        if !(floor.kind == Kind::Bar && redraws) {
            out.push(b'\n');
        }
        self.floor = None;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three sources, of which the first may prompt.
    fn merger() -> Merger {
        let mut merger = Merger::default();
        (0..3).for_each(|source| merger.insert_source(source, source == 0));
        merger
    }

    impl Merger {
        /// Pushes at `millis` and returns what can be written then.
        fn at(&mut self, millis: u64, pushes: &[(usize, &str)]) -> String {
            let now = Duration::from_millis(millis);
            for (source, text) in pushes {
                self.push(*source, text.as_bytes(), now);
            }
            let mut out = Vec::new();
            self.drain(now, &mut out);
            String::from_utf8(out).unwrap()
        }
    }

    #[test]
    fn a_line_in_pieces_stays_whole_however_long_it_takes() {
        let mut merger = merger();
        assert_eq!(merger.at(0, &[(1, "a\nloading"), (2, "b\n")]), "a\nb\n");
        assert_eq!(merger.at(60_000, &[(2, "c\n")]), "c\n");
        assert_eq!(merger.at(90_000, &[(1, " done\n")]), "loading done\n");
    }

    #[test]
    fn a_prompt_shows_and_others_wait_for_the_rest_of_its_line() {
        let mut merger = merger();
        assert_eq!(merger.at(0, &[(0, "name? ")]), "");
        assert_eq!(merger.at(100, &[]), "name? ");
        assert_eq!(merger.at(5000, &[(1, "log\n")]), "");
        assert_eq!(merger.at(6900, &[(0, "ok\n")]), "ok\nlog\n");
    }

    #[test]
    fn others_do_not_wait_for_ever() {
        let mut merger = merger();
        merger.at(0, &[(0, "(Pdb) ")]);
        merger.at(100, &[]);
        merger.push(1, b"log\n", Duration::from_secs(1));
        let again = merger.drain(Duration::from_secs(1), &mut Vec::new());
        assert_eq!(again, Some(MAX_WAIT));
        assert_eq!(merger.at(3000, &[]), "\nlog\n");
    }

    #[test]
    fn bars_share_a_row_and_hold_no_line_back() {
        let mut merger = merger();
        merger.at(0, &[(1, "\r10%"), (2, "\r11%")]);
        assert_eq!(merger.at(100, &[]), "\r10%\r11%");
        assert_eq!(merger.at(101, &[(0, "log\n")]), "\nlog\n");
    }

    #[test]
    fn last_lines_without_a_newline_are_kept_apart() {
        let mut merger = merger();
        merger.at(0, &[(1, "one"), (2, "two")]);
        merger.close(1);
        merger.close(2);
        assert_eq!(merger.at(1, &[]), "one\ntwo");
    }

    #[test]
    fn an_unfinished_line_keeps_its_source_while_others_come_and_go() {
        let mut merger = merger();
        merger.at(0, &[(2, "\r10%")]);
        merger.close(1);
        assert_eq!(merger.at(100, &[]), "\r10%");
        assert!(!merger.remove_if_spent(0) && merger.remove_if_spent(1));
        assert_eq!(merger.at(101, &[(1, ".")]), ".");
        merger.insert_source(1, false);
        assert_eq!(merger.at(102, &[(2, ".")]), ".");
        merger.close(2);
        assert!(!merger.remove_if_spent(2));
        assert_eq!(merger.at(103, &[(1, "log\n")]), "\nlog\n");
        assert!(merger.remove_if_spent(2));
    }

    #[test]
    fn a_line_too_long_to_keep_is_streamed_while_others_wait() {
        let mut merger = merger();
        let long = "x".repeat(MAX_PENDING);
        assert!(merger.at(0, &[(1, &long), (2, &long)]) == long);
        assert!(merger.has_room(1) && !merger.has_room(2));
        assert_eq!(merger.at(1, &[(1, "\r"), (0, "log\n")]), "\r");
        assert!(merger.at(2, &[(1, "\n")]) == format!("\nlog\n{long}"));
    }
}
