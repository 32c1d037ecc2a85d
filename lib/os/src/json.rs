//! The body of a message on a link, whose sender is not trusted.

use std::io;

use serde::de::DeserializeOwned;

pub const MAX_MESSAGE: u32 = 32 << 20;
/// Parsed, an object takes hundreds of bytes and a value dozens. A full pool's listing has 65,537
/// objects of four values each.
const MAX_OBJECTS: usize = 100_000;
const MAX_VALUES: usize = 1_000_000;

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    let count = |marks: &[u8]| body.iter().filter(|byte| marks.contains(byte)).count();
    if count(b"{[") > MAX_OBJECTS || count(b",") > MAX_VALUES {
        return Err(io::Error::other("a control message has too many parts"));
    }
    Ok(serde_json::from_slice(body)?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn the_longest_listing_parses_and_what_would_take_gigabytes_does_not() {
        let parses = |value: Value| super::parse::<Value>(value.to_string().as_bytes()).is_ok();
        let volume = json!({"name": "pool/web@monday", "size": 1, "mapped": 1, "created": 1});
        assert!(parses(json!({"volumes": vec![volume; 65_536]})));
        assert!(!parses(vec![json!({}); 100_000].into()));
        assert!(!parses(vec![0; 1_000_002].into()));
    }
}
