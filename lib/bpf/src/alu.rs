//! Arithmetic where BPF and Rust differ (RFC 9669, section 4.1). None of it can fail.

#![expect(clippy::cast_possible_truncation, reason = "narrow operations take the low bits")]

#[inline(always)]
pub(crate) fn low(value: u64) -> u32 {
    value as u32
}

/// The low `BITS` bits, as a signed number.
#[inline(always)]
pub(crate) fn signed<const BITS: u32>(value: u64) -> i64 {
    (value << (64 - BITS)).cast_signed() >> (64 - BITS)
}

#[inline(always)]
pub(crate) fn extend<const BITS: u32>(value: u64) -> u64 {
    signed::<BITS>(value).cast_unsigned()
}

#[inline(always)]
pub(crate) fn div(a: u64, b: u64) -> u64 {
    a.checked_div(b).unwrap_or(0)
}

#[inline(always)]
pub(crate) fn rem(a: u64, b: u64) -> u64 {
    a.checked_rem(b).unwrap_or(a)
}

#[inline(always)]
pub(crate) fn signed_div(a: i64, b: i64) -> u64 {
    if b == 0 { 0 } else { a.wrapping_div(b).cast_unsigned() }
}

#[inline(always)]
pub(crate) fn signed_rem(a: i64, b: i64) -> u64 {
    if b == 0 { a } else { a.wrapping_rem(b) }.cast_unsigned()
}
