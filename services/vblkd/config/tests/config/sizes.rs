//! Sizes: their spellings, their arithmetic and their limits.

use vblk_config::{format_size, parse_size};

use crate::*;

#[test]
fn every_spelling_means_powers_of_1024() {
    for text in
        ["4G", "4g", "4 GiB", "4GB", "4gb", "4Gi", " 4096 M ", "4\u{a0}G", "4294967296", "4.0G"]
    {
        assert_eq!(parse_size(text), Ok(4 << 30), "{text}");
    }
}

#[test]
fn fractions_are_exact() {
    assert_eq!(parse_size("1.5T"), Ok(3 << 39));
    assert_eq!(parse_size("8192.0000000000009094947017729282379150390625T"), Ok((1 << 53) + 1));
    assert!(parse_size("0.1K").unwrap_err().contains("whole number"));
}

#[test]
fn overflow_is_refused() {
    assert_eq!(parse_size("18446744073709551615"), Ok(u64::MAX));
    assert!(parse_size("15.99999999999999999999999E").unwrap_err().contains("whole number"));
    for text in ["18446744073709551616", "16777216T", "16E"] {
        assert!(parse_size(text).unwrap_err().contains("too large"), "{text}");
    }
}

#[test]
fn what_is_no_size_is_refused() {
    for text in ["", ".", "G", "-4G", "4X", "4GG", "1.2.3", "1e9", "4 Gbit", "4é", "1,5G", "4 096"]
    {
        assert!(parse_size(text).unwrap_err().contains("is not a size"), "{text}");
    }
}

#[test]
fn formatted_size_never_overstates() {
    let sizes = [0, 1000, 10 << 10, 3 << 19, 4 << 30, 4095 << 20, u64::MAX];
    let texts = ["0 B", "1000 B", "10 KiB", "1.5 MiB", "4 GiB", "3.99 GiB", "15.99 EiB"];
    assert_eq!(sizes.map(format_size), texts);
}

#[test]
fn file_size_is_whole_sectors() {
    let text = |size| format!("[file.x]\npath = 'x'\nsize = {size}");
    assert!(matches!(kind(&text("0x400")), Kind::File(file) if file.size == Some(1024)));
    refused(&text("1000"), 3, &["multiple of 512", "512 and 1024"]);
    refused(&text("'1.1G'"), 3, &["1181115904 and 1181116416"]);
    refused(&text("0"), 3, &["at least 512"]);
    refused(&text("'8E'"), 3, &["at most 7.99 EiB"]);
    refused(&text("-512"), 3, &["must be a size"]);
    refused(&text("1.5"), 3, &["must be a size"]);
}

#[test]
fn volume_is_whole_sectors_up_to_a_pebibyte() {
    let text = |size| format!("[snap.x]\non = 'a'\n[snap.x.volumes]\nv = '{size}'");
    accepted(&text("1024T"));
    refused(&text("1025T"), 4, &["at most 1 PiB"]);
    refused(&text("513"), 4, &["512 and 1024"]);
}
