//! Shared mappings of files in memory, through which a busy worker reaches their pages without
//! the kernel having to look each one up.
//!
//! Only pages that are known to exist are reached so, because touching a hole would fill it.
//! If a fault finds the file cut short or its file system full, system calls do the request again.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::Slice;
use crate::system::foreign::Alarm;

const PAGE: u64 = 4096;
/// The kernel is asked about this many pages at a time.
const RUN: u64 = u64::BITS as u64;
const WINDOW: u64 = 128 << 20;
/// Bounds the page tables, and the time that a dead router takes to let go of its files.
const MAX_WINDOWS: usize = 128;
const MAX_OFFSET: u64 = 1 << 42;
/// A worker is busy after this many requests without a sleep. A light load would only pay for faults.
const BUSY: u32 = 64;
/// Windows are closed when it has not been for this long.
const LINGER: Duration = Duration::from_secs(5);
/// Faulting a run in costs about as much as the window saves on this many small requests.
const WARM: u32 = 16;

#[derive(Clone, Copy)]
enum Run {
    /// Left to system calls so far, for this many requests. A large one counts as several.
    Cold(u32),
    /// Which of its pages exist.
    Warm(u64),
}

struct Window {
    memory: Slice,
    runs: [Run; (WINDOW / PAGE / RUN) as usize],
}

#[derive(Default)]
pub(super) struct Windows {
    /// By file, and then by offset.
    all: Vec<Vec<Option<Box<Window>>>>,
    count: usize,
    alarm: Alarm,
    foreseen: Vec<*mut u8>,
    streak: u32,
    due: Duration,
}

/// The runs of a file that `range` touches, each with a bit for each page that it touches.
#[inline]
fn runs(range: &Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    let (first, end) = (range.start / PAGE, range.end.div_ceil(PAGE));
    let below = |run: u64, page: u64| match page.saturating_sub(run * RUN) {
        RUN.. => u64::MAX,
        count => (1 << count) - 1,
    };
    (first / RUN..end.div_ceil(RUN)).map(move |run| (run, below(run, end) & !below(run, first)))
}

/// Which of the first pages of `memory`, at most a run of them, exist.
fn existing(memory: &Slice) -> u64 {
    let mut pages = [0u8; u64::BITS as usize];
    let len = memory.len().min(index(RUN * PAGE));
    // SAFETY: the range is mapped, and the kernel writes a byte for each of its pages, which are
    // no smaller than PAGE. If it fails, they are left as zeros.
    unsafe { libc::mincore(memory.as_ptr().cast(), len, pages.as_mut_ptr()) };
    pages.iter().rev().fold(0, |bits, page| bits << 1 | u64::from(page & 1))
}

#[inline]
fn index(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

impl Windows {
    /// Whether a file in memory can have windows. Of a file that we could not open for writing
    /// ourselves, the kernel says that every page exists, even far past its end.
    pub fn suit(handle: BorrowedFd) -> bool {
        // SAFETY: sysconf only returns a number.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        u64::try_from(page) == Ok(PAGE)
            && Slice::map(handle, 1 << 62, index(PAGE)).is_ok_and(|it| existing(&it) == 0)
    }

    /// The bytes of `range`, if they can be reached. Follow their use with [`Self::have_held`].
    #[inline]
    pub fn find(&mut self, file: u32, handle: BorrowedFd, range: &Range<u64>) -> Option<Slice> {
        self.streak = self.streak.saturating_add(1);
        let (number, start) = (index(range.start / WINDOW), range.start % WINDOW);
        if self.window(file, number).is_none() {
            self.open(file, handle, range.start)?;
        }
        let (window, len) = (self.window(file, number)?, range.end - range.start);
        let bytes = window.memory.get(index(start), index(len))?;
        let exists = runs(&(start..start + len)).all(|(run, wanted)| {
            let (known, at) = (&mut window.runs[index(run)], index(run * RUN * PAGE));
            match known {
                Run::Warm(_) => {}
                Run::Cold(count) if *count < WARM => *count += 1 + wanted.count_ones() / 8,
                _ => *known = Run::Warm(existing(&window.memory.slice(at, index(RUN * PAGE)))),
            }
            matches!(known, Run::Warm(pages) if *pages & wanted == wanted)
        });
        exists.then_some(bytes)
    }

    #[inline]
    pub fn foresee(&mut self, file: u32, offset: u64) {
        let base = self.window(file, index(offset / WINDOW)).map(|it| it.memory.as_ptr());
        self.foreseen.extend(base.map(|base| base.wrapping_add(index(offset % WINDOW))));
    }

    /// Most of the wait for a random page is for its address to be translated. The CPU does
    /// several of those at once only if nothing comes between them.
    pub fn prefetch(&mut self) {
        for _address in self.foreseen.drain(..) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and has no effect that a program can see.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T1>(_address.cast());
            }
        }
    }

    #[inline]
    fn window(&mut self, file: u32, number: usize) -> Option<&mut Window> {
        self.all.get_mut(file as usize)?.get_mut(number)?.as_deref_mut()
    }

    fn open(&mut self, file: u32, handle: BorrowedFd, offset: u64) -> Option<()> {
        if self.streak < BUSY || self.count == MAX_WINDOWS || offset >= MAX_OFFSET {
            return None;
        }
        let memory = Slice::map(handle, offset - offset % WINDOW, index(WINDOW)).ok()?;
        self.alarm.guard(&memory, index(PAGE));
        self.all.resize_with(self.all.len().max(file as usize + 1), Vec::new);
        let (windows, number) = (&mut self.all[file as usize], index(offset / WINDOW));
        windows.resize_with(windows.len().max(number + 1), || None);
        windows[number] = Some(Box::new(Window { memory, runs: [Run::Cold(0); _] }));
        self.count += 1;
        Some(())
    }

    /// Whether all that was found has been the file's. If not, what was done with it is void.
    #[inline]
    pub fn have_held(&mut self) -> bool {
        let have_held = !self.alarm.is_raised();
        if !have_held {
            *self = Self::default();
        }
        have_held
    }

    /// Notes that system calls have made the pages of `range`, or may have removed them.
    pub fn note(&mut self, file: u32, range: &Range<u64>, exist: bool) {
        const RUNS: u64 = WINDOW / PAGE / RUN;
        for (run, pages) in runs(range) {
            let window = self.window(file, index(run / RUNS));
            match window.map(|window| &mut window.runs[index(run % RUNS)]) {
                Some(Run::Warm(known)) if exist => *known |= pages,
                Some(known) if !exist => *known = Run::Cold(0),
                _ => {}
            }
        }
    }

    pub fn close(&mut self, file: u32) {
        let windows = self.all.get_mut(file as usize).map(std::mem::take);
        self.count -= windows.into_iter().flatten().flatten().count();
    }

    /// Precedes a sleep, and returns how long that may be. A call closes one window at most,
    /// which takes a few milliseconds.
    pub fn rest(&mut self, now: Duration) -> Option<Duration> {
        if std::mem::take(&mut self.streak) >= BUSY {
            self.due = now + LINGER;
        }
        if self.count > 0 && now >= self.due {
            drop(self.all.iter_mut().flatten().find_map(Option::take));
            self.count -= 1;
        }
        (self.count > 0).then(|| self.due.saturating_sub(now))
    }
}
