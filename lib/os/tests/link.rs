//! The limits of a link's messages.

#![cfg(target_os = "linux")]

use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use vblk_os::Link;

#[test]
fn message_over_32_mib_is_refused_at_its_length() {
    // The body never comes, which only a reader that waits for it finds out.
    for (len, kind) in [(32u32 << 20, ErrorKind::UnexpectedEof), ((32 << 20) + 1, ErrorKind::Other)]
    {
        let (link, theirs) = Link::pair().unwrap();
        UnixStream::from(theirs).write_all(&len.to_le_bytes()).unwrap();
        assert_eq!(link.receive::<()>().unwrap_err().kind(), kind);
    }
}

#[test]
fn message_carries_128_handles_and_is_not_sent_with_many_more() {
    let (link, theirs) = Link::pair().unwrap();
    assert!(link.send(&1, &[link.as_fd(); 160]).is_err());
    link.send(&2, &[link.as_fd(); 128]).unwrap();
    let (number, handles) = Link::adopt(theirs).unwrap().receive::<u8>().unwrap();
    assert_eq!((number, handles.len()), (2, 128));
}
