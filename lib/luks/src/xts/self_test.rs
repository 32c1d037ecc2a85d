//! Tests the engines on the processor that is about to use them.
//!
//! The reference must give the answers that IEEE 1619 publishes. Each other engine must then give
//! the reference's, both ways, for each sector size and each length at which its loops can end.

use super::{Kind, TWEAK_UNIT, Xts};

/// One more than the sectors that any engine takes in a batch, so that it runs a whole batch,
/// each partial one, and the step from one to the next.
const SECTORS: usize = 9;

/// A vector of IEEE 1619-2007, annex B. Its plaintext counts from 0 to 255, twice.
struct Vector {
    key: &'static [u128],
    tweak: u64,
    /// The first and the last block of its ciphertext.
    ends: [u128; 2],
}

const VECTOR_4: Vector = Vector {
    key: &[0x27182818284590452353602874713526, 0x31415926535897932384626433832795],
    tweak: 0,
    ends: [0x27a7479befa1d476489f308cd4cfa6e2, 0x0a282df920147beabe421ee5319d0568],
};

const VECTOR_10: Vector = Vector {
    key: &[
        0x27182818284590452353602874713526,
        0x62497757247093699959574966967627,
        0x31415926535897932384626433832795,
        0x02884197169399375105820974944592,
    ],
    tweak: 0xff,
    ends: [0x1c3b3a102f770386e4836c99e370cf9b, 0xc4f36ffda9fcea70b9c6e693e148c151],
};

/// The first of `kinds` that this processor has and gets right, for keys of `length` bytes.
pub fn first_that_passes(kinds: &[Kind], reference: Kind, length: usize) -> Option<Kind> {
    let vector = if length == 32 { VECTOR_4 } else { VECTOR_10 };
    let key: Vec<u8> = vector.key.iter().flat_map(|part| part.to_be_bytes()).collect();
    let reference = reference.expand(&key).filter(|it| reproduces(it, &vector))?;
    kinds.iter().copied().find(|kind| {
        let Some(xts) = kind.expand(&key) else { return false };
        let passes = [512, 1024, 2048, 4096].into_iter().all(|it| agrees(&xts, &reference, it));
        if !passes {
            log::warn!(
                "this CPU gives wrong results in the {} cipher, so that is not used",
                xts.name
            );
        }
        passes
    })
}

fn reproduces(xts: &Xts, vector: &Vector) -> bool {
    let plain: Vec<u8> = (0..=255).chain(0..=255).collect();
    let (mut cipher, mut back) = ([0; 512], [0; 512]);
    xts.encrypt(vector.tweak, 512, &plain, &mut cipher);
    xts.decrypt(vector.tweak, 512, &cipher, &mut back);
    let (blocks, _) = cipher.as_chunks();
    [blocks[0], blocks[31]].map(u128::from_be_bytes) == vector.ends && back[..] == plain
}

fn agrees(xts: &Xts, reference: &Xts, sector_size: usize) -> bool {
    // Every bit of the sector number changes, where it wraps.
    let tweak = 0u64.wrapping_sub(3 * (sector_size / TWEAK_UNIT) as u64);
    // A prime period, so that no two lanes of a vector hold the same block.
    let plain: Vec<u8> = (0..251).cycle().take(SECTORS * sector_size).collect();
    let (mut cipher, mut output) = (vec![0; plain.len()], vec![0; plain.len()]);
    reference.encrypt(tweak, sector_size, &plain, &mut cipher);
    (1..=SECTORS).all(|sectors| {
        let len = sectors * sector_size;
        let (plain, cipher, output) = (&plain[..len], &cipher[..len], &mut output[..len]);
        xts.encrypt(tweak, sector_size, plain, output);
        let encrypts = output == cipher;
        xts.decrypt(tweak, sector_size, cipher, output);
        encrypts && output == plain
    })
}
