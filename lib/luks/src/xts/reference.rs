//! XTS by the `xts-mode` crate: a block at a time, and written by someone else.
//!
//! It judges the fast engines, so it must share no code with them. It serves where they all fail.

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit, consts::U16};
use xts_mode::{Xts128, get_tweak_default};

use super::{MAX_SECTOR_SIZE, TWEAK_UNIT};

pub struct Cipher<C>(Xts128<C>);

impl<C: KeyInit + BlockCipherEncrypt<BlockSize = U16> + BlockCipherDecrypt> Cipher<C> {
    pub fn new(key: &[u8]) -> Option<Box<Self>> {
        let expand = |half| C::new_from_slice(half).ok();
        let (data, tweak) = key.split_at(key.len() / 2);
        Some(Box::new(Self(Xts128::new(expand(data)?, expand(tweak)?))))
    }

    pub fn run<const ENCRYPT: bool>(
        &self,
        mut tweak: u64,
        sector_size: usize,
        src: &[u8],
        dst: &mut [u8],
    ) {
        // The crate works in place, and nothing half done may be in the destination.
        let sector = &mut [0; MAX_SECTOR_SIZE][..sector_size];
        for (src, dst) in src.chunks(sector_size).zip(dst.chunks_mut(sector_size)) {
            sector.copy_from_slice(src);
            if ENCRYPT {
                self.0.encrypt_sector(sector, get_tweak_default(tweak.into()));
            } else {
                self.0.decrypt_sector(sector, get_tweak_default(tweak.into()));
            }
            dst.copy_from_slice(sector);
            tweak = tweak.wrapping_add((sector_size / TWEAK_UNIT) as u64);
        }
    }
}
