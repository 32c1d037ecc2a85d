//! Sizes as people write and read them. Units are powers of 1024, and no float is involved.

use crate::error::quote;

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Parses `4096`, `4G`, `4 GiB`, `4gb` or `1.5T` into a whole number of bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match parse_rounded(text)? {
        (bytes, true) => Ok(bytes),
        (bytes, false) => Err(format!(
            "{} is not a whole number of bytes; write {bytes} or use a smaller unit",
            quote(text)
        )),
    }
}

/// The size rounded down to a byte, and whether that lost nothing.
pub(crate) fn parse_rounded(text: &str) -> Result<(u64, bool), String> {
    let bad = |why: &str| format!("{} is not a size: {why}", quote(text));
    if text.contains(',') {
        return Err(bad("a comma is ambiguous; write a fraction as 1.5G and thousands as 1500M"));
    }
    let trimmed = text.trim();
    let unit = trimmed.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &trimmed[..trimmed.len() - unit.len()];
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(bad("write a positive number and a unit, such as 512M, 4G or 1.5T"));
    }
    let scale = scale(unit.trim_start()).ok_or_else(|| bad("the units are K, M, G, T and P"))?;

    // Long multiplication from the last digit keeps a fraction of any length exact.
    let (mut part, mut exact) = (0, true);
    for digit in fraction.bytes().rev() {
        part += u64::from(digit - b'0') * scale;
        exact &= part % 10 == 0;
        part /= 10;
    }
    (whole.bytes())
        .try_fold(0u64, |n, digit| n.checked_mul(10)?.checked_add(u64::from(digit - b'0')))
        .and_then(|n| n.checked_mul(scale)?.checked_add(part))
        .map(|bytes| (bytes, exact))
        .ok_or_else(|| format!("{} is too large: a size must be below 16 EiB", quote(text)))
}

fn scale(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_uppercase();
    if matches!(&*unit, "" | "B" | "BYTES") {
        return Some(1);
    }
    let (letter, rest) = unit.split_at_checked(1)?;
    let power = 1 + "KMGTPE".find(letter)?;
    matches!(rest, "" | "B" | "I" | "IB").then(|| 1 << (10 * power))
}

/// `4 GiB`, `1.5 MiB`, `512 B`. Cut off after two decimals, so it never overstates.
pub fn format_size(bytes: u64) -> String {
    let power = bytes.max(1).ilog2() as usize / 10;
    let hundredths = (u128::from(bytes) * 100) >> (10 * power);
    let number = format!("{}.{:02}", hundredths / 100, hundredths % 100);
    format!("{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power])
}
