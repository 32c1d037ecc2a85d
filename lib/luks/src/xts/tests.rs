//! Holds every engine that this processor runs to the reference and to IEEE 1619.

use super::reference;
use super::*;

fn engines(key: &[u8]) -> Vec<Xts> {
    let engines = std::iter::once(Xts::portable(key).unwrap());
    #[cfg(target_arch = "x86_64")]
    let engines = vector::Width::WIDEST_FIRST
        .into_iter()
        .filter_map(|width| Xts::vector(key, width))
        .chain(engines);
    engines.collect()
}

fn hex(text: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

#[test]
fn every_engine_reproduces_ieee_1619_vector_10() {
    let key = hex(concat!(
        "2718281828459045235360287471352662497757247093699959574966967627",
        "3141592653589793238462643383279502884197169399375105820974944592",
    ));
    let head = hex("1c3b3a102f770386e4836c99e370cf9bea00803f5e482357a4ae12d414a3e63b");
    let tail = hex("c4f36ffda9fcea70b9c6e693e148c151");
    let plain: Vec<u8> = (0..=255).chain(0..=255).collect();
    for xts in engines(&key) {
        let mut cipher = [0; 512];
        xts.encrypt(0xff, 512, &plain, &mut cipher);
        assert_eq!(cipher[..32], head, "{}", xts.engine());
        assert_eq!(cipher[496..], tail, "{}", xts.engine());
    }
}

#[test]
fn every_engine_agrees_with_the_reference_at_any_length_alignment_and_tweak() {
    for seed in 0..1000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut key = vec![0; 32 << rng.u32(..2)];
        rng.fill(&mut key);
        let sector_size = 512 << rng.u32(..4);
        let tweak = match rng.u32(..3) {
            0 => rng.u64(..),
            1 => u64::from(u32::MAX) - rng.u64(..20),
            _ => u64::MAX - rng.u64(..20),
        };
        let length = sector_size * rng.usize(..20);
        let mut input = vec![0; length + 64];
        rng.fill(&mut input);
        let plain = &input[rng.usize(..64)..][..length];
        let mut expected = plain.to_vec();
        reference::encrypt(&key, tweak, sector_size, &mut expected).unwrap();

        for xts in engines(&key) {
            let mut output = vec![0; length + 64];
            let output = &mut output[rng.usize(..64)..][..length];
            xts.encrypt(tweak, sector_size, plain, output);
            assert!(*output == expected, "{}, seed {seed}", xts.engine());
            xts.decrypt(tweak, sector_size, &expected, output);
            assert!(output == plain, "{}, seed {seed}", xts.engine());
        }
    }
}

#[test]
fn the_fastest_engine_is_chosen() {
    let key = [1; 64];
    assert_eq!(Xts::new(&key).unwrap().engine(), engines(&key)[0].engine());
}

#[test]
fn keys_of_other_lengths_are_refused() {
    for length in [0, 16, 31, 33, 48, 63, 65, 128] {
        assert_eq!(Xts::new(&vec![1; length]).err(), Some(KeyError { length }));
    }
}

#[test]
#[should_panic(expected = "partial sector")]
fn a_partial_sector_is_never_left_unencrypted() {
    let xts = Xts::new(&[1; 64]).unwrap();
    xts.encrypt(0, 4096, &[0; 4608], &mut [0; 4608]);
}
