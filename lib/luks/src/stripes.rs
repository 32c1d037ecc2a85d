//! LUKS's anti-forensic splitter: a key is spread over many stripes, and losing any one loses it.
//!
//! All stripes but the last are random. The last is the key, masked by a hash chain over the rest.

use zeroize::Zeroizing;

use super::Hash;

/// Turns random `stripes`, each as long as `key`, into ones that [`merge`] to it.
pub fn split(hash: Hash, key: &[u8], stripes: &mut [u8]) {
    let (rest, last) = stripes.split_at_mut(stripes.len() - key.len());
    last.copy_from_slice(key);
    xor_into(last, &mask(hash, key.len(), rest));
}

/// Recovers a key from one or more stripes of `key_size` bytes.
pub fn merge(hash: Hash, key_size: usize, stripes: &[u8]) -> Zeroizing<Vec<u8>> {
    let (rest, last) = stripes.split_at(stripes.len() - key_size);
    let mut key = mask(hash, key_size, rest);
    xor_into(&mut key, last);
    key
}

fn mask(hash: Hash, key_size: usize, stripes: &[u8]) -> Zeroizing<Vec<u8>> {
    let mut mask = Zeroizing::new(vec![0; key_size]);
    for stripe in stripes.chunks_exact(key_size) {
        xor_into(&mut mask, stripe);
        for (index, piece) in (0u32..).zip(mask.chunks_mut(hash.output_size())) {
            let diffused = Zeroizing::new(hash.digest(&[&index.to_be_bytes(), piece]));
            piece.copy_from_slice(&diffused[..piece.len()]);
        }
    }
    mask
}

fn xor_into(target: &mut [u8], source: &[u8]) {
    for (target, source) in target.iter_mut().zip(source) {
        *target ^= source;
    }
}
