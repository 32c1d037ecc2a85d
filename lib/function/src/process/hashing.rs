//! A second link to the supervisor, which crypt has while it opens with a passphrase.
//!
//! The supervisor's first message on it is a [`LiveHeader`]. After that crypt sends how many bytes
//! its next hash needs, waits for an empty message, hashes, and sends zero. The process waits
//! whole, as it does for the hash itself. Its death ends the link, and so gives the memory back.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

use serde_json::Value;
use vblk_os::Link;

/// For crypt on a snapshot, the key slots of the volume that it was taken of; otherwise null. An
/// error says why the pool has not given them.
pub type LiveHeader = Result<Value, String>;

thread_local! {
    static LINK: RefCell<Option<Link>> = const { RefCell::new(None) };
}

pub(super) fn connect(handle: OwnedFd) -> io::Result<LiveHeader> {
    let link = Link::adopt(handle)?;
    let (header, _) = link.receive()?;
    LINK.set(Some(link));
    Ok(header)
}

pub(super) fn disconnect() {
    LINK.set(None);
}

/// The right to use some memory for a hash, until this is dropped.
pub struct Turn {
    bytes: u64,
}

/// Returns when the stack can spare `bytes`. Without a supervisor, that is at once.
pub fn wait_for_turn(bytes: u64) -> Turn {
    LINK.with_borrow(|link| {
        if let Some(link) = link.as_ref().filter(|_| bytes > 0) {
            // An error means that the supervisor has gone, and this process is about to follow.
            let _ = link.send(&bytes, &[]).and_then(|()| link.receive::<()>());
        }
    });
    Turn { bytes }
}

impl Drop for Turn {
    fn drop(&mut self) {
        LINK.with_borrow(|link| {
            if let Some(link) = link.as_ref().filter(|_| self.bytes > 0) {
                let _ = link.send(&0, &[]);
            }
        });
    }
}
