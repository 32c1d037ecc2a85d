//! XTS on the `aes` crate, for processors without VAES.
//!
//! That crate is fast only when given many blocks at once, so the tweaks of a whole batch are
//! computed first. The batch stays on the stack until it is finished, never in the destination.

use aes::Block;
use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit, consts::U16};

use super::{MAX_SECTOR_SIZE, TWEAK_UNIT};

/// Every sector size divides this, so a batch holds whole sectors.
const BATCH_BYTES: usize = MAX_SECTOR_SIZE;

pub struct Cipher<C> {
    data: C,
    tweak: C,
}

impl<C: KeyInit + BlockCipherEncrypt<BlockSize = U16> + BlockCipherDecrypt> Cipher<C> {
    pub fn new(key: &[u8]) -> Option<Box<Self>> {
        let expand = |half| C::new_from_slice(half).ok();
        let (data, tweak) = key.split_at(key.len() / 2);
        Some(Box::new(Cipher { data: expand(data)?, tweak: expand(tweak)? }))
    }

    pub fn run<const ENCRYPT: bool>(
        &self,
        first_tweak: u64,
        sector_size: usize,
        src: &[u8],
        dst: &mut [u8],
    ) {
        let mut ivs = sector_ivs(first_tweak, sector_size);
        let mut tweaks = [[0; 16]; BATCH_BYTES / 16];
        let mut scratch = [0; BATCH_BYTES];
        for (src, dst) in src.chunks(BATCH_BYTES).zip(dst.chunks_mut(BATCH_BYTES)) {
            let tweaks = &mut tweaks[..src.len() / 16];
            let scratch = &mut scratch[..src.len()];
            self.fill_tweaks(&mut ivs, sector_size / 16, tweaks);
            xor(src, tweaks.as_flattened(), scratch);
            let (blocks, _) = Block::slice_as_chunks_mut(scratch);
            if ENCRYPT {
                self.data.encrypt_blocks(blocks);
            } else {
                self.data.decrypt_blocks(blocks);
            }
            xor(scratch, tweaks.as_flattened(), dst);
        }
    }

    fn fill_tweaks(
        &self,
        ivs: impl Iterator<Item = [u8; 16]>,
        sector_blocks: usize,
        tweaks: &mut [[u8; 16]],
    ) {
        let mut firsts = [Block::default(); BATCH_BYTES / TWEAK_UNIT];
        let firsts = &mut firsts[..tweaks.len() / sector_blocks];
        for (first, iv) in firsts.iter_mut().zip(ivs) {
            first.0 = iv;
        }
        self.tweak.encrypt_blocks(firsts);
        for (sector, first) in tweaks.chunks_exact_mut(sector_blocks).zip(firsts) {
            let mut tweak = u128::from_le_bytes(first.0);
            for slot in sector {
                *slot = tweak.to_le_bytes();
                tweak = times_x(tweak);
            }
        }
    }
}

/// The plain64 initialisation vectors of one sector after another, without end.
fn sector_ivs(first_tweak: u64, sector_size: usize) -> impl Iterator<Item = [u8; 16]> {
    let step = (sector_size / TWEAK_UNIT) as u64;
    std::iter::successors(Some(first_tweak), move |n| Some(n.wrapping_add(step)))
        .map(|n| u128::from(n).to_le_bytes())
}

/// Multiplies by x modulo x^128 + x^7 + x^2 + x + 1, without a branch on the secret top bit.
fn times_x(tweak: u128) -> u128 {
    (tweak << 1) ^ ((tweak >> 127).wrapping_neg() & 0x87)
}

fn xor(a: &[u8], b: &[u8], out: &mut [u8]) {
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out = a ^ b;
    }
}
