//! The form of the passphrases that vblk generates.
//!
//! Nobody can guess 256 random bits, so such a passphrase needs no slow hash. It carries a
//! checksum, by which any node that is given the file can tell it from one that a person chose.

use std::fmt::Write as _;

use zeroize::Zeroizing;

const PREFIX: &str = "vblk-";
pub const RANDOM_BYTES: usize = 32;
/// The prefix and the random digits, which is what the checksum covers.
const BODY: usize = PREFIX.len() + 2 * RANDOM_BYTES;

fn suffix(body: &[u8]) -> String {
    format!("-{:08x}", crc32fast::hash(body))
}

/// The passphrase is printable, so that it can be copied to a password manager or to paper.
pub fn passphrase(random: &[u8; RANDOM_BYTES]) -> Zeroizing<String> {
    // Sized once, so that no copy is left behind by a string that grows.
    let mut text = Zeroizing::new(String::with_capacity(2 * BODY));
    text.push_str(PREFIX);
    for byte in random {
        write!(text, "{byte:02x}").expect("a string takes any text");
    }
    let suffix = suffix(text.as_bytes());
    text.push_str(&suffix);
    text
}

/// Whether `passphrase` came from [`passphrase`].
pub fn is_generated(passphrase: &[u8]) -> bool {
    passphrase.split_at_checked(BODY).is_some_and(|(body, rest)| {
        body.starts_with(PREFIX.as_bytes()) && rest == suffix(body).as_bytes()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unedited_generated_passphrase_is_recognised() {
        let text = passphrase(&[0xa7; RANDOM_BYTES]);
        assert!(is_generated(text.as_bytes()));
        for other in [text.replace("a7a7", "0000"), text[..BODY].into(), "a7".repeat(32)] {
            assert!(!is_generated(other.as_bytes()), "{other}");
        }
    }
}
