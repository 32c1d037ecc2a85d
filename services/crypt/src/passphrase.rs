//! What can be told from the bytes of a passphrase.
//!
//! As in cryptsetup, all of a key file counts, so nothing that an editor has added is taken off.

use anyhow::ensure;
use vblk_function::process::generated::is_generated;

use crate::luks::{Hash, Pbkdf};

const BYTE_ORDER_MARKS: [&[u8]; 3] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];

fn without_mark(bytes: &[u8]) -> &[u8] {
    BYTE_ORDER_MARKS.iter().find_map(|mark| bytes.strip_prefix(*mark)).unwrap_or(bytes)
}

/// Says in what way there is no passphrase here. A crash can leave a file full of zeros.
fn blankness(bytes: &[u8]) -> Option<&'static str> {
    let is_blank = |byte: &u8| byte.is_ascii_whitespace() || *byte == 0;
    match without_mark(bytes) {
        _ if bytes.is_empty() => Some("is empty"),
        [] => Some("holds only a byte-order mark"),
        b"\n" | b"\r\n" => Some("holds only a newline"),
        text => text.iter().all(is_blank).then_some("holds only white space or zeros"),
    }
}

/// Refuses what must not go into a new key slot. `name` says where it came from.
pub fn check_new(name: &str, bytes: &[u8]) -> anyhow::Result<()> {
    let blankness = blankness(bytes);
    ensure!(blankness.is_none(), "{name} {}", blankness.unwrap_or_default());
    Ok(())
}

/// What to add to the message for a key file that does not open: its likely cause, or nothing.
pub fn hint(bytes: &[u8]) -> String {
    if let Some(blankness) = blankness(bytes) {
        return format!(" (the file {blankness})");
    }
    let start =
        (without_mark(bytes).len() < bytes.len()).then_some("starts with a byte-order mark");
    let end = match bytes {
        [.., b'\r', b'\n'] => Some("ends in a Windows newline, CR LF"),
        [.., b'\n'] => Some("ends in a newline"),
        _ => None,
    };
    match Vec::from_iter(start.into_iter().chain(end)).join(" and ") {
        nothing if nothing.is_empty() => nothing,
        oddities => format!(" (the file {oddities}: was that meant?)"),
    }
}

/// How a new slot hashes this passphrase: as `usual`, unless vblk has generated it.
pub fn pbkdf_for(bytes: &[u8], usual: Pbkdf) -> Pbkdf {
    match usual {
        _ if !is_generated(bytes) => usual,
        Pbkdf::Pbkdf2 { hash, .. } => Pbkdf::least(hash),
        Pbkdf::Argon2id(_) | Pbkdf::Argon2i(_) => Pbkdf::least(Hash::Sha256),
    }
}
