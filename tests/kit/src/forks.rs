//! A child that another test has just forked holds a copy of each of our sockets until it runs its
//! program. A client that is dropped meanwhile would still be connected, and keep its disk.

use std::io::{self, PipeReader, PipeWriter, Read};

/// Make it before a socket, and drop it after. The drop waits until no child has the socket.
pub struct ForkGuard {
    reader: PipeReader,
    /// Whoever inherits the socket inherits this too, and closes both at once.
    writer: Option<PipeWriter>,
}

impl Default for ForkGuard {
    fn default() -> Self {
        let (reader, writer) = io::pipe().unwrap();
        Self { reader, writer: Some(writer) }
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        self.writer = None;
        let _ = self.reader.read_to_end(&mut Vec::new());
    }
}
