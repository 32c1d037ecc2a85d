//! The encryption function: LUKS2 and plain AES-XTS.
