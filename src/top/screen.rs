//! The whole of a terminal, borrowed for a table that scrolls, and left as it was found.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::render::{cut, screen};

/// To the alternate screen without a cursor, and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
const CTRL_C: u8 = 3;

pub struct Screen {
    before: Termios,
    signalled: UnixStream,
    /// The first is the heading, which stays.
    lines: Vec<String>,
    scrolled: usize,
}

fn write(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

impl Screen {
    /// Returns `None` if no keys can be read.
    pub fn open() -> io::Result<Option<Self>> {
        let Ok(before) = termios::tcgetattr(io::stdin()) else { return Ok(None) };
        let (signalled, sender) = UnixStream::pair()?;
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
        }
        let mut keys = before.clone();
        keys.local_modes.remove(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG);
        keys.special_codes[SpecialCodeIndex::VMIN] = 1;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &keys)?;
        let screen = Self { before, signalled, lines: Vec::new(), scrolled: 0 };
        write(ENTER).map(|()| Some(screen))
    }

    pub fn show(&mut self, text: &str) -> io::Result<()> {
        self.lines = text.lines().map(str::to_owned).collect();
        self.draw()
    }

    fn draw(&mut self) -> io::Result<()> {
        let (columns, rows) = screen(io::stdout());
        let Some((heading, lines)) = self.lines.split_first() else { return Ok(()) };
        let room = rows.saturating_sub(2);
        self.scrolled = self.scrolled.min(lines.len().saturating_sub(room));
        let mut text = format!("\x1b[H\x1b[7m{}\x1b[m\x1b[K\n", cut(heading, columns));
        let shown = lines[self.scrolled..].iter().take(room);
        text.extend(shown.map(|line| cut(line, columns) + "\x1b[K\n"));
        let keys =
            if lines.len() > room { "q quits; j, k and the arrows scroll" } else { "q quits" };
        write(&format!("{text}\x1b[2m{}\x1b[m\x1b[J", cut(keys, columns)))
    }

    /// Follows the keys for this long. Returns false as soon as the user leaves.
    pub fn stays_for(&mut self, time: Duration) -> io::Result<bool> {
        let (end, input) = (Instant::now() + time, io::stdin());
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let handles = [input.as_fd(), self.signalled.as_fd()];
            let mut waits = handles.map(|handle| PollFd::from_borrowed_fd(handle, PollFlags::IN));
            match poll(&mut waits, Timespec::try_from(left).ok().as_ref()) {
                Ok(0) | Err(Errno::INTR) => continue,
                result => result?,
            };
            let mut keys = [0; 64];
            let is_signalled = !waits[1].revents().is_empty();
            let len = if is_signalled { 0 } else { rustix::io::read(&input, &mut keys)? };
            for key in &keys[..len] {
                // An arrow is an escape sequence that ends in A or B.
                match *key {
                    b'q' | b'Q' | CTRL_C => return Ok(false),
                    b'j' | b'B' => self.scrolled += 1,
                    b'k' | b'A' => self.scrolled = self.scrolled.saturating_sub(1),
                    _ => {}
                }
            }
            if len == 0 {
                return Ok(false);
            }
            self.draw()?;
        }
        Ok(true)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.before);
    }
}
