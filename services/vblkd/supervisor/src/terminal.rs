//! Asks for a passphrase on standard input, if that is a terminal.
//!
//! Unlike with the usual crates, a question can be withdrawn while another thread waits for its
//! answer, and the terminal is then left as it was found. As in cryptsetup, the passphrase is the
//! line's bytes, without the newline.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context as _, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios::{
    self, LocalModes, OptionalActions, QueueSelector, SpecialCodeIndex, Termios,
};
use vblk_os::process::secret;
use zeroize::Zeroizing;

/// What a terminal holds of one line.
const MAX_LINE: usize = 4096;

/// The user has typed Ctrl-C.
#[derive(Debug)]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Hides what is typed. Dropping it ends that, and withdraws the question.
pub struct Hidden {
    before: Termios,
    _withdraw: PipeWriter,
}

pub struct Prompt {
    terminal: File,
    withdrawn: PipeReader,
    interrupt: u8,
}

/// Never waits.
pub fn open() -> anyhow::Result<(Hidden, Prompt)> {
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask for the passphrase on");
    let terminal = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Touching the terminal from there would stop this whole process.
    ensure!(
        termios::tcgetpgrp(&terminal).ok().is_none_or(|it| it == rustix::process::getpgrp()),
        "a job in the background cannot ask for the passphrase"
    );
    let (withdrawn, _withdraw) = io::pipe()?;
    let before = termios::tcgetattr(&terminal)?;
    let mut hidden = before.clone();
    hidden.local_modes.remove(LocalModes::ECHO | LocalModes::ECHONL | LocalModes::ISIG);
    hidden.local_modes.insert(LocalModes::ICANON);
    // Ctrl-C ends the line instead of the process, which would leave the terminal blind.
    let interrupt = before.special_codes[SpecialCodeIndex::VINTR];
    hidden.special_codes[SpecialCodeIndex::VEOL] = interrupt;
    termios::tcsetattr(&terminal, OptionalActions::Now, &hidden)?;
    Ok((Hidden { before, _withdraw }, Prompt { terminal, withdrawn, interrupt }))
}

impl Drop for Hidden {
    fn drop(&mut self) {
        // Half a passphrase must not reach the shell.
        let _ = termios::tcflush(io::stdin(), QueueSelector::IFlush);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.before);
    }
}

impl Prompt {
    pub fn ask(&self, question: &str) -> anyhow::Result<Zeroizing<Vec<u8>>> {
        self.show(&format!("{question}: "));
        let line = self.read_line().context("the terminal cannot be read");
        self.show("\n");
        let mut line = line?;
        match line.pop() {
            Some(b'\n') => Ok(line),
            Some(last) if last == self.interrupt => Err(Interrupted.into()),
            _ => bail!("no passphrase was typed"),
        }
    }

    /// Asks twice, and gives the user three chances to type the same.
    pub fn ask_new(&self, question: &str) -> anyhow::Result<Zeroizing<Vec<u8>>> {
        for _ in 0..3 {
            let first = self.ask(question)?;
            if first.trim_ascii().is_empty() {
                self.show("It cannot be empty.\n");
            } else if first == self.ask("The same again")? {
                return Ok(first);
            } else {
                self.show("The two differ.\n");
            }
        }
        bail!("no new passphrase was typed twice alike")
    }

    fn show(&self, text: &str) {
        // Standard input may be open for reading only.
        if (&self.terminal).write_all(text.as_bytes()).is_err() {
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }

    fn read_line(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        let handles = [self.withdrawn.as_fd(), self.terminal.as_fd()];
        let mut waits = handles.map(|handle| PollFd::from_borrowed_fd(handle, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
        if !waits[0].revents().is_empty() {
            return Err(ErrorKind::Interrupted.into());
        }
        let mut line = Zeroizing::new(vec![0; MAX_LINE]);
        secret::expect_secrets();
        secret::lock(line.as_slice());
        let len = (&self.terminal).read(&mut line)?;
        line.truncate(len);
        Ok(line)
    }
}
