//! Finds out whether a user's program is a function that we can work with.
//!
//! It speaks first. So a program that is something else is given no handle, and the router never
//! hears of it.

use std::io::{self, ErrorKind};
use std::sync::{Arc, mpsc};

use serde::Deserialize;
use serde_json::Value;
use vblk_function::control::{Hello, PROTOCOL};
use vblk_os::Link;
use vblk_supervisor_core::{Death, printable};

use crate::executor::programs::TO_ANSWER;

pub type Greeting = Result<Hello, Trouble>;

#[derive(Debug, PartialEq)]
pub enum Trouble {
    Ended,
    Silent,
    Garbled,
    Version(u64),
    CannotRun(String),
}

impl Trouble {
    /// Follows the program's path in a message.
    pub fn explain(&self, death: &Death) -> String {
        const FOREIGN: &str = "does not behave as a vblk function";
        match self {
            // On Redox a link that was never taken up may not end with its process.
            Self::Ended | Self::Silent if death.crashed => {
                format!("{FOREIGN}: it ended before it had greeted vblk ({})", death.how)
            }
            Self::Ended => {
                "was killed, or closed its standard input, before it had greeted vblk".into()
            }
            Self::Silent => {
                format!("{FOREIGN}: it said nothing for {} seconds", TO_ANSWER.as_secs())
            }
            Self::Garbled => format!("{FOREIGN}: what it said first is no greeting"),
            Self::Version(version) => format!(
                "speaks version {version} of the protocol for functions, and this vblk speaks \
                 version {PROTOCOL}; rebuild it with this release's kit"
            ),
            Self::CannotRun(why) => format!("cannot be run: {why}"),
        }
    }
}

/// This waits, so it is not for the main thread. Its own thread ends with the process.
pub fn wait(link: Arc<Link>) -> Greeting {
    let (sender, heard) = mpsc::channel();
    let listen = move || sender.send(link.receive().map(|(message, _)| message)).ok();
    let listener = std::thread::Builder::new().spawn(listen);
    listener.map_err(|error| Trouble::CannotRun(error.to_string()))?;
    judge(heard.recv_timeout(TO_ANSWER).or(Err(Trouble::Silent))?)
}

fn judge(first: io::Result<Value>) -> Greeting {
    let first = first.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => Trouble::Ended,
        _ => Trouble::Garbled,
    })?;
    if let Value::String(why) = &first {
        return Err(Trouble::CannotRun(printable(why)));
    }
    // Before all else, which a later version may have changed.
    match first["vblk_function"].as_u64() {
        None | Some(0) => Err(Trouble::Garbled),
        Some(version) if version != u64::from(PROTOCOL) => Err(Trouble::Version(version)),
        Some(_) => Hello::deserialize(first).or(Err(Trouble::Garbled)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_this_version_is_served_and_any_other_is_named_whatever_its_form() {
        let changes_data = |first| judge(Ok(first)).map(|hello| hello.changes_data);
        let ours = json!({"vblk_function": PROTOCOL, "changes_data": true});
        assert_eq!(changes_data(ours), Ok(true));
        let first = json!({"vblk_function": 1, "changes_data": true});
        assert_eq!(changes_data(first), Err(Trouble::Version(1)));
        assert_eq!(changes_data(json!({"vblk_function": 999})), Err(Trouble::Version(999)));
        for first in
            [json!({"vblk_function": PROTOCOL}), json!({"vblk_function": 0}), json!([1, true])]
        {
            assert_eq!(changes_data(first), Err(Trouble::Garbled));
        }
    }
}
