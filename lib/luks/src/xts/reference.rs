//! XTS by the `xts-mode` crate: slow, in place, and written by someone else.
//!
//! It is the judge of the fast engines, so it must share no code with them.

use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit, consts::U16};
use xts_mode::{Xts128, get_tweak_default};

use super::{KeyError, TWEAK_UNIT};

/// Encrypts `data`, a whole number of sectors, in place.
pub fn encrypt(
    key: &[u8],
    first_tweak: u64,
    sector_size: usize,
    data: &mut [u8],
) -> Result<(), KeyError> {
    match key.len() {
        32 => encrypt_with::<aes::Aes128>(key, first_tweak, sector_size, data),
        _ => encrypt_with::<aes::Aes256>(key, first_tweak, sector_size, data),
    }
}

fn encrypt_with<C: KeyInit + BlockCipherEncrypt<BlockSize = U16> + BlockCipherDecrypt>(
    key: &[u8],
    first_tweak: u64,
    sector_size: usize,
    data: &mut [u8],
) -> Result<(), KeyError> {
    let expand = |half| C::new_from_slice(half).map_err(|_| KeyError { length: key.len() });
    let (data_key, tweak_key) = key.split_at(key.len() / 2);
    let xts = Xts128::new(expand(data_key)?, expand(tweak_key)?);
    for (index, sector) in data.chunks_exact_mut(sector_size).enumerate() {
        let number = first_tweak.wrapping_add((index * sector_size / TWEAK_UNIT) as u64);
        let iv = get_tweak_default(number.into());
        xts.encrypt_sector(sector, iv);
    }
    Ok(())
}
