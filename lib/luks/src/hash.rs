//! The hash functions that a header may name, and the only place that turns a name into a type.

use sha2::Digest;
use zeroize::Zeroize;

use super::Error;

macro_rules! hashes {
    ($($variant:ident $name:literal $type:ty,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Hash {
            $($variant,)*
        }

        impl Hash {
            const ALL: &[Hash] = &[$(Hash::$variant,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Hash::$variant => $name,)*
                }
            }

            pub(super) fn output_size(self) -> usize {
                match self {
                    $(Hash::$variant => <$type>::output_size(),)*
                }
            }

            /// The hash of `parts` laid end to end, padded with zeros.
            pub(super) fn digest(self, parts: &[&[u8]]) -> [u8; 64] {
                match self {
                    $(Hash::$variant => digest::<$type>(parts),)*
                }
            }

            pub(super) fn pbkdf2(self, secret: &[u8], salt: &[u8], rounds: u32, out: &mut [u8]) {
                match self {
                    $(Hash::$variant => pbkdf2::pbkdf2_hmac::<$type>(secret, salt, rounds, out),)*
                }
            }
        }
    };
}

hashes! {
    Sha1 "sha1" sha1::Sha1,
    Sha224 "sha224" sha2::Sha224,
    Sha256 "sha256" sha2::Sha256,
    Sha384 "sha384" sha2::Sha384,
    Sha512 "sha512" sha2::Sha512,
    Ripemd160 "ripemd160" ripemd::Ripemd160,
    Whirlpool "whirlpool" whirlpool::Whirlpool,
}

impl Hash {
    pub fn from_name(name: &str) -> Result<Hash, Error> {
        let found = Hash::ALL.iter().find(|hash| hash.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::unsupported("hash", name))
    }
}

fn digest<D: Digest>(parts: &[&[u8]]) -> [u8; 64] {
    let mut hasher = D::new();
    for part in parts {
        hasher.update(part);
    }
    let mut output = hasher.finalize();
    let mut padded = [0; 64];
    padded[..output.len()].copy_from_slice(&output);
    output.as_mut_slice().zeroize();
    padded
}
