//! XTS on x86's vector AES instructions, at 512 or 256 bits.
//!
//! Eight vectors go through the rounds side by side, which hides the latency of each round, and
//! their tweaks are made in the same loop, in registers. The first tweaks of several sectors are
//! encrypted together, or that serial step would cost a 512-byte sector as much as its data.
//!
//! A `Cipher` exists only if the processor has every feature that its width needs.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::{Zeroize, Zeroizing};

use super::TWEAK_UNIT;

/// Vectors in flight. At 512 bits they hold exactly one sector of the smallest size.
const GROUP: usize = 8;

/// Sectors whose first tweaks are encrypted together: one 4 KiB request of small sectors.
const BATCH: usize = 8;

/// The round keys of AES-256. AES-128 uses the first 11.
type RoundKeys = [[u8; 16]; 15];

#[derive(Clone, Copy)]
pub enum Width {
    Bits512,
    Bits256,
}

impl Width {
    fn is_supported(self) -> bool {
        let common = is_x86_feature_detected!("aes")
            && is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("vaes")
            && is_x86_feature_detected!("vpclmulqdq");
        match self {
            Width::Bits512 => {
                common
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
            }
            Width::Bits256 => common,
        }
    }
}

pub struct Cipher {
    encrypt: RoundKeys,
    decrypt: RoundKeys,
    tweak: RoundKeys,
    rounds: usize,
    width: Width,
}

impl Cipher {
    /// `None` if the processor lacks `width`, or the key has neither 32 nor 64 bytes.
    pub fn new(key: &[u8], width: Width) -> Option<Box<Cipher>> {
        let rounds = match key.len() {
            32 => 10,
            64 => 14,
            _ => return None,
        };
        if !width.is_supported() {
            return None;
        }
        let mut cipher = Box::new(Cipher {
            encrypt: RoundKeys::default(),
            decrypt: RoundKeys::default(),
            tweak: RoundKeys::default(),
            rounds,
            width,
        });
        let (data_key, tweak_key) = key.split_at(key.len() / 2);
        // SAFETY: these need AES-NI, which `is_supported` has just found.
        unsafe {
            expand(data_key, &mut cipher.encrypt[..=rounds]);
            expand(tweak_key, &mut cipher.tweak[..=rounds]);
            invert(&cipher.encrypt[..=rounds], &mut cipher.decrypt);
        }
        Some(cipher)
    }

    pub fn run<const ENCRYPT: bool>(&self, tweak: u64, sector: usize, src: &[u8], dst: &mut [u8]) {
        let run = match (self.width, self.rounds) {
            (Width::Bits512, 10) => bits512::run::<ENCRYPT, 10>,
            (Width::Bits512, _) => bits512::run::<ENCRYPT, 14>,
            (Width::Bits256, 10) => bits256::run::<ENCRYPT, 10>,
            (Width::Bits256, _) => bits256::run::<ENCRYPT, 14>,
        };
        // SAFETY: `run` needs only the features of `self.width`, and `new` found them all.
        unsafe { run(self, tweak, sector, src, dst) }
    }
}

impl Drop for Cipher {
    fn drop(&mut self) {
        self.encrypt.zeroize();
        self.decrypt.zeroize();
        self.tweak.zeroize();
    }
}

#[inline(always)]
fn to_register(block: [u8; 16]) -> __m128i {
    // SAFETY: both types are 16 bytes in which every bit pattern is valid.
    unsafe { std::mem::transmute(block) }
}

#[inline(always)]
fn from_register(block: __m128i) -> [u8; 16] {
    // SAFETY: both types are 16 bytes in which every bit pattern is valid.
    unsafe { std::mem::transmute(block) }
}

/// KeyExpansion (FIPS 197, 5.2). The S-box comes from the processor: a table would leak timing.
#[target_feature(enable = "aes")]
fn expand(key: &[u8], round_keys: &mut [[u8; 16]]) {
    let substitute = |word: u32| {
        let assisted = _mm_aeskeygenassist_si128::<0>(_mm_set1_epi32(word.cast_signed()));
        _mm_cvtsi128_si32(assisted).cast_unsigned()
    };
    let bytes = round_keys.as_flattened_mut();
    bytes[..key.len()].copy_from_slice(key);
    let (words, _) = bytes.as_chunks_mut::<4>();
    let key_words = key.len() / 4;
    let mut round_constants = [1, 2, 4, 8, 0x10, 0x20, 0x40, 0x80, 0x1b, 0x36].into_iter();
    let mut word = Zeroizing::new(u32::from_le_bytes(words[key_words - 1]));
    for index in key_words..words.len() {
        if index % key_words == 0 {
            let constant = round_constants.next().expect("AES needs at most ten");
            *word = substitute(word.rotate_right(8)) ^ constant;
        } else if index % key_words == 4 {
            *word = substitute(*word);
        }
        *word ^= u32::from_le_bytes(words[index - key_words]);
        words[index] = word.to_le_bytes();
    }
}

/// The round keys of the equivalent inverse cipher (FIPS 197, 5.3.5), in order of use.
#[target_feature(enable = "aes")]
fn invert(encrypt: &[[u8; 16]], decrypt: &mut RoundKeys) {
    for (round, &key) in encrypt.iter().rev().enumerate() {
        decrypt[round] = if round == 0 || round == encrypt.len() - 1 {
            key
        } else {
            from_register(_mm_aesimc_si128(to_register(key)))
        };
    }
}

/// A loop over a group, written out. The compiler leaves a real loop rolled, which moves the
/// vectors from registers to the stack and costs a third of the speed.
macro_rules! for_each_in_group {
    ($index:ident, $body:block) => {
        for_each_in_group!($index, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $body:block, $($value:literal)*) => {{
        const { assert!([$($value),*].len() == GROUP) };
        $({
            let $index: usize = $value;
            $body
        })*
    }};
}

/// The engine, once per width. It is a macro because target features cannot be generic.
macro_rules! engine {
    (
        mod $name:ident, features $features:literal, vector $vector:ident in $register:ident;
        splat $splat:ident, splat64 $splat64:ident, xor $xor:ident, clmul $clmul:ident,
        bits_left $bits_left:ident, bits_right $bits_right:ident, sub64 $sub64:ident,
        bytes_left $bytes_left:ident, bytes_right $bytes_right:ident,
        encrypt $encrypt:ident $encrypt_last:ident, decrypt $decrypt:ident $decrypt_last:ident
    ) => {
        mod $name {
            use super::*;

            const BYTES: usize = size_of::<$vector>();
            const LANES: usize = BYTES / 16;

            /// The tweaks of eight blocks in a row. The next eight are these times x^8, which
            /// is a shift by a whole byte and so cheaper than any smaller step.
            type Tweaks = [$vector; 8 / LANES];

            #[target_feature(enable = $features)]
            pub fn run<const ENCRYPT: bool, const ROUNDS: usize>(
                cipher: &Cipher,
                mut iv: u64,
                sector_size: usize,
                mut src: &[u8],
                mut dst: &mut [u8],
            ) {
                let keys = if ENCRYPT { &cipher.encrypt } else { &cipher.decrypt };
                let step = (sector_size / TWEAK_UNIT) as u64;
                while !src.is_empty() {
                    for first in first_tweaks::<ROUNDS>(&cipher.tweak, iv, step) {
                        let (Some(from), Some(to)) =
                            (src.split_off(..sector_size), dst.split_off_mut(..sector_size))
                        else {
                            return;
                        };
                        let mut tweaks = spread(first);
                        let (from, _) = from.as_chunks::<BYTES>().0.as_chunks();
                        let (to, _) = to.as_chunks_mut::<BYTES>().0.as_chunks_mut();
                        for (from, to) in from.iter().zip(to) {
                            group::<ENCRYPT, ROUNDS>(keys, &mut tweaks, from, to);
                        }
                    }
                    iv = iv.wrapping_add(BATCH as u64 * step);
                }
            }

            /// The first tweak of each of the next `BATCH` sectors.
            #[inline]
            #[target_feature(enable = $features)]
            fn first_tweaks<const ROUNDS: usize>(
                keys: &RoundKeys,
                first_iv: u64,
                step: u64,
            ) -> [[u8; 16]; BATCH] {
                let ivs: [[u64; 2]; BATCH] =
                    std::array::from_fn(|n| [first_iv.wrapping_add(n as u64 * step), 0]);
                let mut firsts: [[u8; 16]; BATCH] = zerocopy::transmute!(ivs);
                for bytes in firsts.as_flattened_mut().as_chunks_mut().0 {
                    let [encrypted] = rounds::<true, ROUNDS, 1>(keys, [load(bytes)]);
                    store(bytes, encrypted);
                }
                firsts
            }

            #[inline]
            #[target_feature(enable = $features)]
            fn group<const ENCRYPT: bool, const ROUNDS: usize>(
                keys: &RoundKeys,
                tweaks: &mut Tweaks,
                src: &[[u8; BYTES]; GROUP],
                dst: &mut [[u8; BYTES]; GROUP],
            ) {
                let mut masks = [$splat64(0); GROUP];
                let mut blocks = masks;
                for_each_in_group!(index, {
                    let tweak = &mut tweaks[index % (8 / LANES)];
                    masks[index] = *tweak;
                    blocks[index] = $xor(load(&src[index]), *tweak);
                    *tweak = $xor($bytes_left::<1>(*tweak), reduce($bytes_right::<15>(*tweak)));
                });
                let blocks = rounds::<ENCRYPT, ROUNDS, GROUP>(keys, blocks);
                for_each_in_group!(index, {
                    store(&mut dst[index], $xor(blocks[index], masks[index]));
                });
            }

            #[inline]
            #[target_feature(enable = $features)]
            fn rounds<const ENCRYPT: bool, const ROUNDS: usize, const N: usize>(
                keys: &RoundKeys,
                mut blocks: [$vector; N],
            ) -> [$vector; N] {
                let key = $splat(to_register(keys[0]));
                for block in &mut blocks {
                    *block = $xor(*block, key);
                }
                for &key in &keys[1..ROUNDS] {
                    let key = $splat(to_register(key));
                    for block in &mut blocks {
                        *block =
                            if ENCRYPT { $encrypt(*block, key) } else { $decrypt(*block, key) };
                        // The compiler would finish one vector before it starts the next, and
                        // leave the processor to find the overlap. This keeps the order.
                        // SAFETY: the assembly is empty, and only reads a register.
                        unsafe {
                            asm!("/* {} */", in($register) *block, options(nostack));
                        }
                    }
                }
                let key = $splat(to_register(keys[ROUNDS]));
                for block in &mut blocks {
                    *block = if ENCRYPT {
                        $encrypt_last(*block, key)
                    } else {
                        $decrypt_last(*block, key)
                    };
                }
                blocks
            }

            /// A sector's first tweak times x^0 to x^7.
            #[inline]
            #[target_feature(enable = $features)]
            fn spread(first: [u8; 16]) -> Tweaks {
                const POWERS: [u64; 16] = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7];
                // SAFETY: both types are 128 bytes in which every bit pattern is valid.
                let mut tweaks: Tweaks = unsafe { std::mem::transmute(POWERS) };
                let first = $splat(to_register(first));
                for tweak in &mut tweaks {
                    let power = *tweak;
                    // Shifts work on 64-bit halves: what leaves the low half enters the high
                    // one, and what leaves the high half is reduced.
                    let carries = $bits_right(first, $sub64($splat64(64), power));
                    let shifted = $xor($bits_left(first, power), $bytes_left::<8>(carries));
                    *tweak = $xor(shifted, reduce($bytes_right::<8>(carries)));
                }
                tweaks
            }

            /// What bits shifted past x^127 are worth, given x^128 = x^7 + x^2 + x + 1.
            #[inline]
            #[target_feature(enable = $features)]
            fn reduce(overflow: $vector) -> $vector {
                $clmul::<0>(overflow, $splat64(0x87))
            }

            #[inline(always)]
            fn load(bytes: &[u8; BYTES]) -> $vector {
                // SAFETY: the reference covers a whole vector, and any bit pattern is one.
                unsafe { bytes.as_ptr().cast::<$vector>().read_unaligned() }
            }

            #[inline(always)]
            fn store(bytes: &mut [u8; BYTES], vector: $vector) {
                // SAFETY: the exclusive reference covers a whole vector, which has no padding.
                unsafe { bytes.as_mut_ptr().cast::<$vector>().write_unaligned(vector) }
            }
        }
    };
}

engine! {
    mod bits512, features "aes,avx2,vaes,vpclmulqdq,avx512f,avx512bw", vector __m512i in zmm_reg;
    splat _mm512_broadcast_i32x4, splat64 _mm512_set1_epi64,
    xor _mm512_xor_si512, clmul _mm512_clmulepi64_epi128,
    bits_left _mm512_sllv_epi64, bits_right _mm512_srlv_epi64, sub64 _mm512_sub_epi64,
    bytes_left _mm512_bslli_epi128, bytes_right _mm512_bsrli_epi128,
    encrypt _mm512_aesenc_epi128 _mm512_aesenclast_epi128,
    decrypt _mm512_aesdec_epi128 _mm512_aesdeclast_epi128
}

engine! {
    mod bits256, features "aes,avx2,vaes,vpclmulqdq", vector __m256i in ymm_reg;
    splat _mm256_broadcastsi128_si256, splat64 _mm256_set1_epi64x,
    xor _mm256_xor_si256, clmul _mm256_clmulepi64_epi128,
    bits_left _mm256_sllv_epi64, bits_right _mm256_srlv_epi64, sub64 _mm256_sub_epi64,
    bytes_left _mm256_bslli_epi128, bytes_right _mm256_bsrli_epi128,
    encrypt _mm256_aesenc_epi128 _mm256_aesenclast_epi128,
    decrypt _mm256_aesdec_epi128 _mm256_aesdeclast_epi128
}
