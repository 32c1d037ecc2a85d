//! The encryption function: LUKS2 and plain AES-XTS.

pub mod luks;
pub mod xts;
