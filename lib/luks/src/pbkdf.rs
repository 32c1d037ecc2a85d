//! Turns a passphrase into a key, slowly.
//!
//! Costs come from untrusted headers, so they are checked before any work. The limits on time
//! are ten or more times what cryptsetup chooses for its usual two seconds.

use std::str::FromStr;

use argon2::{Algorithm, Argon2, Block, Params, Version};
use zeroize::Zeroizing;

use super::{Error, Hash};

const LEAST_ITERATIONS: u32 = 1000;
const MAX_ITERATIONS: u32 = 200_000_000;
/// 4 GiB, which is also cryptsetup's limit.
const MAX_MEMORY_KIB: u32 = 4 << 20;
/// Memory times passes, which is what Argon2's running time follows: 128 GiB.
const MAX_WORK_KIB: u64 = 128 << 20;
const MAX_LANES: u32 = 64;

/// A passphrase hash and its cost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pbkdf {
    Argon2id(Argon2Cost),
    Argon2i(Argon2Cost),
    Pbkdf2 { hash: Hash, iterations: u32 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Argon2Cost {
    /// At least 8 for each lane.
    pub memory_kib: u32,
    pub passes: u32,
    /// They are computed in turn here; cryptsetup gives each a thread.
    pub lanes: u32,
}

impl Default for Argon2Cost {
    fn default() -> Self {
        Argon2Cost { memory_kib: 256 << 10, passes: 4, lanes: 4 }
    }
}

impl Default for Pbkdf {
    fn default() -> Self {
        Pbkdf::Argon2id(Argon2Cost::default())
    }
}

impl FromStr for Pbkdf {
    type Err = Error;

    fn from_str(name: &str) -> Result<Pbkdf, Error> {
        match name {
            "argon2id" => Ok(Pbkdf::Argon2id(Argon2Cost::default())),
            "argon2i" => Ok(Pbkdf::Argon2i(Argon2Cost::default())),
            "pbkdf2" => Ok(Pbkdf::pbkdf2(Hash::Sha256)),
            _ => Err(Error::unsupported("PBKDF", name)),
        }
    }
}

impl Pbkdf {
    /// At the cost that a new slot gets.
    pub fn pbkdf2(hash: Hash) -> Pbkdf {
        Pbkdf::Pbkdf2 { hash, iterations: 2_000_000 }
    }

    /// The least that cryptsetup takes, for a passphrase that cannot be guessed anyway.
    pub fn least(hash: Hash) -> Pbkdf {
        Pbkdf::Pbkdf2 { hash, iterations: LEAST_ITERATIONS }
    }

    /// With this many rounds of PBKDF2, or passes of Argon2. The least are cryptsetup's.
    pub fn with_iterations(mut self, wanted: u32) -> Result<Pbkdf, Error> {
        let (count, least) = match &mut self {
            Pbkdf::Argon2id(cost) | Pbkdf::Argon2i(cost) => (&mut cost.passes, 4),
            Pbkdf::Pbkdf2 { iterations, .. } => (iterations, LEAST_ITERATIONS),
        };
        if wanted < least {
            return Err(Error::Unsupported(format!("a cost of under {least} iterations")));
        }
        *count = wanted;
        Ok(self)
    }

    /// How many bytes of memory it takes, if it is run at all.
    pub fn memory(self) -> u64 {
        match self {
            Pbkdf::Argon2id(cost) | Pbkdf::Argon2i(cost) => u64::from(cost.memory_kib) << 10,
            Pbkdf::Pbkdf2 { .. } => 0,
        }
    }

    pub(super) fn check(self) -> Result<(), Error> {
        match self {
            Pbkdf::Argon2id(cost) | Pbkdf::Argon2i(cost) => cost.params().map(drop),
            Pbkdf::Pbkdf2 { iterations, .. } => {
                check_cost("PBKDF2 iterations", iterations, MAX_ITERATIONS)
            }
        }
    }

    pub fn derive(
        self,
        secret: &[u8],
        salt: &[u8],
        length: usize,
    ) -> Result<Zeroizing<Vec<u8>>, Error> {
        self.check()?;
        let mut key = Zeroizing::new(vec![0; length]);
        match self {
            Pbkdf::Argon2id(cost) => argon2(Algorithm::Argon2id, cost, secret, salt, &mut key)?,
            Pbkdf::Argon2i(cost) => argon2(Algorithm::Argon2i, cost, secret, salt, &mut key)?,
            Pbkdf::Pbkdf2 { hash, iterations } => hash.pbkdf2(secret, salt, iterations, &mut key),
        }
        Ok(key)
    }
}

fn check_cost(what: &str, cost: impl Into<u64>, limit: impl Into<u64>) -> Result<(), Error> {
    let (cost, limit) = (cost.into(), limit.into());
    if (1..=limit).contains(&cost) {
        return Ok(());
    }
    let refused = format!("a cost of {cost} {what} (outside 1 to {limit})");
    Err(Error::Unsupported(refused))
}

impl Argon2Cost {
    fn params(self) -> Result<Params, Error> {
        let work = u64::from(self.memory_kib) * u64::from(self.passes);
        check_cost("KiB of Argon2 memory", self.memory_kib, MAX_MEMORY_KIB)?;
        check_cost("KiB over all Argon2 passes", work, MAX_WORK_KIB)?;
        check_cost("Argon2 lanes", self.lanes, MAX_LANES)?;
        Params::new(self.memory_kib, self.passes, self.lanes, None).map_err(refused)
    }
}

fn refused(cause: argon2::Error) -> Error {
    Error::Unsupported(format!("this Argon2 setting ({cause})"))
}

fn argon2(
    algorithm: Algorithm,
    cost: Argon2Cost,
    secret: &[u8],
    salt: &[u8],
    key: &mut [u8],
) -> Result<(), Error> {
    let (kib, params) = (cost.memory_kib, cost.params()?);

    // The key can be computed from the last blocks, so they are as secret as it is.
    let mut memory = Zeroizing::new(Vec::new());
    memory.try_reserve_exact(params.block_count()).map_err(|_| Error::OutOfMemory { kib })?;
    memory.resize(params.block_count(), Block::default());
    Argon2::new(algorithm, Version::V0x13, params)
        .hash_password_into_with_memory(secret, salt, key, memory.as_mut_slice())
        .map_err(refused)
}
