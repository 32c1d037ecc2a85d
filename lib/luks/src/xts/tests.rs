//! Holds every engine that this processor runs to the reference and to IEEE 1619.

use super::*;

fn engines(key: &[u8]) -> Vec<Xts> {
    FASTEST_FIRST.iter().filter_map(|kind| kind.expand(key)).collect()
}

#[test]
fn every_engine_reproduces_ieee_1619_and_passes_the_self_test() {
    for length in [32, 64] {
        for kind in FASTEST_FIRST.iter().filter(|kind| kind.expand(&vec![1; length]).is_some()) {
            assert!(
                self_test::first_that_passes(&[*kind], REFERENCE, length).is_some(),
                "{}",
                kind.0
            );
            assert!(
                self_test::first_that_passes(&[REFERENCE], *kind, length).is_some(),
                "{}",
                kind.0
            );
        }
    }
}

#[test]
fn an_engine_that_gives_wrong_results_is_passed_over() {
    // It decrypts what it has encrypted, so only an outside answer shows the fault.
    let faulty = Kind("faulty", |key| REFERENCE.1(&vec![7; key.len()]));
    let chosen =
        |kinds: &[Kind], judge| self_test::first_that_passes(kinds, judge, 64).map(|it| it.0);
    assert_eq!(chosen(&[faulty, REFERENCE], REFERENCE), Some("reference"));
    assert_eq!(chosen(&[faulty], faulty), None);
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
        REFERENCE.expand(&key).unwrap().encrypt(tweak, sector_size, plain, &mut expected);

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
        assert_eq!(Xts::new(&vec![1; length]).err(), Some(KeyError { length }.into()));
    }
}

#[test]
#[should_panic(expected = "partial sector")]
fn a_partial_sector_is_never_left_unencrypted() {
    let xts = Xts::new(&[1; 64]).unwrap();
    xts.encrypt(0, 4096, &[0; 4608], &mut [0; 4608]);
}
