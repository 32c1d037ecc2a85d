//! A process of ours: starting it, talking to it, passing on its log, and its end.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGKILL, SIGSYS};
use vblk_os::Link;
use vblk_os::process::{self, Executable, Spawned};
use vblk_supervisor_core::{Death, LogLimit, printable};

use super::threads::{self, Lane};

/// A handle that messages which have yet to be sent can share.
pub type Shared = Arc<OwnedFd>;

const LOG_LINE_BYTES: u64 = 1024;

/// Killed when dropped.
pub struct Child {
    /// Until it is reaped.
    process: Option<process::Child>,
    pub pid: u32,
    pub link: Arc<Link>,
}

impl Child {
    pub fn spawn(
        executable: Option<&Executable>,
        role: &str,
        node: &str,
        title: String,
    ) -> io::Result<Self> {
        Self::adopt(process::spawn(executable, role, node)?, title)
    }

    /// The only way in which a user's program may be run.
    pub fn spawn_users(executable: &Executable, node: &str, title: String) -> io::Result<Self> {
        Self::adopt(process::spawn_users(executable, node)?, title)
    }

    fn adopt(Spawned { child, link, log }: Spawned, title: String) -> io::Result<Self> {
        let child = Self { pid: child.id(), process: Some(child), link: Arc::new(link) };
        threads::dedicated(move || relay_log(log, &title))?;
        Ok(child)
    }

    pub fn kill(&mut self) {
        self.process.iter_mut().for_each(|process| drop(process.kill()));
    }

    /// Makes sure that it is dead, and says how it died. That takes as long as it is stuck in the
    /// kernel, so it is not for the main thread.
    pub fn reap(mut self) -> Death {
        self.kill();
        let status = self.process.take().expect("it is reaped once").wait();
        let signal = status.as_ref().ok().and_then(ExitStatusExt::signal);
        let how = match status {
            _ if signal == Some(SIGSYS) => "stopped by the sandbox".into(),
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        Death { how, crashed: signal != Some(SIGKILL) }
    }

    /// Kills it now. Another thread waits for its end, and then calls `ended`.
    pub fn end(mut self, ended: impl FnOnce(Death) + Send + 'static) {
        self.kill();
        threads::run(move || ended(self.reap()));
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        if let Some(mut process) = self.process.take() {
            threads::run(move || drop(process.wait()));
        }
    }
}

/// Sends messages over a link in their order, and never makes the sender wait.
pub struct Outbox(Lane<Sending>);

struct Sending {
    link: Arc<Link>,
    /// Taken when a message could not be sent. No later one is.
    on_failure: Option<Box<dyn FnOnce(io::Error) + Send>>,
}

impl Outbox {
    pub fn new(link: Arc<Link>, on_failure: impl FnOnce(io::Error) + Send + 'static) -> Self {
        Self(Lane::new(Sending { link, on_failure: Some(Box::new(on_failure)) }))
    }

    pub fn send(&self, message: impl Serialize + Send + 'static, handles: Vec<Shared>) {
        self.0.run(move |Sending { link, on_failure }| {
            let handles: Vec<_> = handles.iter().map(AsFd::as_fd).collect();
            if on_failure.is_some()
                && let Err(error) = link.send(&message, &handles)
                && let Some(on_failure) = on_failure.take()
            {
                on_failure(error);
            }
        });
    }
}

/// Has a thread pass each message on a link to `hear`, and at its end, or after any garbage, `None`.
pub fn listen<T: DeserializeOwned>(
    link: Arc<Link>,
    hear: impl Fn(Option<(T, Vec<OwnedFd>)>) + Send + 'static,
) -> io::Result<()> {
    threads::dedicated(move || {
        while let Ok(message) = link.receive() {
            hear(Some(message));
        }
        hear(None);
    })
}

fn relay_log(pipe: PipeReader, title: &str) {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    let (mut limit, started) = (LogLimit::default(), Instant::now());
    while pipe.by_ref().take(LOG_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        let text = printable(String::from_utf8_lossy(&line).trim_end());
        let parts =
            text.split_once(' ').and_then(|(level, text)| Some((level.parse().ok()?, text)));
        let (level, text) = parts.unwrap_or((log::Level::Warn, &text));
        if limit.allows(title, started.elapsed()) {
            log::log!(level, "{title}: {text}");
        }
        line.clear();
    }
}
