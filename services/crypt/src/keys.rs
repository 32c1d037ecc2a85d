//! The commands that add, change and remove passphrases.
//!
//! Hashing a passphrase takes seconds, in which crypt would serve nobody. So the caller asks for
//! each slot's [`Recipe`], does the hashing, and sends only what comes out.

use anyhow::{Context as _, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vblk_function::{Context, Geometry, Lock, Status};
use zeroize::Zeroizing;

use crate::luks::{self, Base64, Excerpt, Hash, Header, Kdf, NewKey, Pbkdf, SALT_SIZE, Step};
use crate::open;

/// The answer to `slots`. It comes from crypt, so its methods believe none of it.
#[derive(Deserialize, Serialize)]
pub struct Listing {
    pub slots: Vec<Recipe>,
    /// Of a new slot's key.
    key_size: usize,
    /// In LUKS1, a new slot must use PBKDF2 with this hash.
    luks1_hash: Option<String>,
}

/// How a passphrase becomes the key of one slot.
#[derive(Deserialize, Serialize)]
pub struct Recipe {
    slot: u8,
    kdf: Kdf,
    key_size: usize,
}

/// What shows that the caller knows a slot's passphrase.
#[derive(Deserialize, Serialize)]
pub struct Proof {
    pub slot: u8,
    key: Base64,
}

/// A slot to be made.
#[derive(Deserialize, Serialize)]
pub struct New {
    kdf: Kdf,
    key: Base64,
}

fn derive(kdf: &Kdf, passphrase: &[u8], size: usize) -> anyhow::Result<Base64> {
    ensure!(matches!(size, 32 | 64), "a key slot cannot have a key of {size} bytes");
    Ok(Base64(kdf.pbkdf()?.derive(passphrase, &kdf.salt.0, size)?.to_vec()))
}

/// What shows that the caller has the key of a plain volume.
pub(crate) fn plain_hash(key: &[u8]) -> Result<Zeroizing<Vec<u8>>, luks::Error> {
    Pbkdf::Pbkdf2 { hash: Hash::Sha256, iterations: 64 }.derive(key, b"vblk plain key", 32)
}

impl Proof {
    pub fn of_a_plain_key(key: &[u8]) -> anyhow::Result<Self> {
        Ok(Self { slot: 0, key: Base64(plain_hash(key)?.to_vec()) })
    }
}

/// The header in `live`, if it is the one to open a snapshot that has the header `own`.
pub(crate) async fn live_slots<'a>(
    own: &Header,
    live: Option<&'a Excerpt>,
) -> Option<(Header, &'a Excerpt)> {
    let header = live?.header().await.ok()??;
    header.has_the_key_of(own).then_some((header, live?))
}

impl Listing {
    /// The most memory that [`Self::proofs`] takes at once, in bytes.
    pub fn memory(&self) -> u64 {
        self.slots.iter().filter_map(|it| Some(it.kdf.pbkdf().ok()?.memory())).max().unwrap_or(0)
    }

    /// Hashes `passphrase` for one slot after the other. Only `test-key` tells which are right.
    pub fn proofs(&self, passphrase: &[u8]) -> impl Iterator<Item = anyhow::Result<Proof>> {
        self.slots.iter().take(luks::MAX_SLOTS.into()).map(|Recipe { slot, kdf, key_size }| {
            Ok(Proof { slot: *slot, key: derive(kdf, passphrase, *key_size)? })
        })
    }

    /// `wanted`, if the header can hold it.
    pub fn pbkdf(&self, wanted: Pbkdf) -> anyhow::Result<Pbkdf> {
        let hash = self.luks1_hash.as_deref().map(Hash::from_name).transpose()?;
        Ok(hash.map_or(wanted, Pbkdf::pbkdf2))
    }

    pub fn new_slot(
        &self,
        pbkdf: Pbkdf,
        salt: [u8; SALT_SIZE],
        passphrase: &[u8],
    ) -> anyhow::Result<New> {
        let kdf = Kdf::new(pbkdf, salt.into());
        Ok(New { key: derive(&kdf, passphrase, self.key_size)?, kdf })
    }
}

pub(crate) struct Keys {
    cx: Context,
    child: Geometry,
    /// Held from reading the header to the last write.
    turn: Lock,
}

impl Keys {
    pub fn new(cx: &Context, child: Geometry) -> Self {
        Self { cx: cx.clone(), child, turn: Lock::new(cx) }
    }

    pub async fn command(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        let volume = open::recall(&self.cx).context("its volume key is lost")?;
        if volume.is_plain() && method == "test-key" {
            let proof: Proof = parse(&params, "key")?;
            return Ok((proof.key.0 == *plain_hash(&volume.key)?).into());
        }
        ensure!(!volume.is_plain(), "format = \"plain\" has no header, and so no passphrases");
        let _turn = self.turn.take().await;
        let read = async |offset, into: &mut [u8]| {
            self.cx.read(0, offset, into).await.map_err(|status| status.to_string())
        };
        let header = luks::find(read, self.child.size).await?.context("its header has gone")?;
        // A snapshot is read-only, so no change is ever worked out from its volume's header.
        let live: Option<Excerpt> = parse(&params, "live_header")?;
        let live = live_slots(&header, live.as_ref().filter(|_| self.child.read_only)).await;
        let header = live.as_ref().map_or(&header, |(header, _)| header);
        let read = async |offset, into: &mut [u8]| match &live {
            Some((_, excerpt)) => excerpt.read(offset, into),
            None => read(offset, into).await,
        };
        let opens = async |it: &Proof| header.opens(read, it.slot, &it.key.0, &volume.key).await;
        let (adds, removes) = match method {
            "slots" => return list(header, volume.key.len()),
            "test-key" => return Ok(opens(&parse(&params, "key")?).await?.into()),
            "add-key" => (true, false),
            "change-key" => (true, true),
            "remove-key" => (false, true),
            _ => bail!("it has no command {method}"),
        };
        ensure!(!self.child.read_only, "it is read-only");
        let old: Vec<Proof> = parse(&params, "old")?;
        ensure!((1..=luks::MAX_SLOTS.into()).contains(&old.len()), "`old` must have 1 to 32 keys");
        for proof in &old {
            ensure!(opens(proof).await?, "the key does not open slot {}", proof.slot);
        }
        let new: Option<New> = adds.then(|| parse(&params, "new")).transpose()?;
        let new = match &new {
            Some(New { kdf, key }) => {
                Some(NewKey { pbkdf: kdf.pbkdf()?, salt: &kdf.salt.0, slot_key: &key.0 })
            }
            None => None,
        };
        let gone: Vec<_> = old.iter().filter(|_| removes).map(|proof| proof.slot).collect();
        let steps = header.change(&volume.key, new, &gone, |bytes| self.cx.random(bytes))?;
        self.apply(steps).await.map_err(|status| {
            anyhow!(
                "writing its header failed ({status}); the change may or may not have been made"
            )
        })?;
        Ok(Value::Null)
    }

    async fn apply(&self, steps: Vec<Step>) -> Result<(), Status> {
        // A command that failed may have left the header that we go by in a cache.
        self.cx.flush(0).await?;
        for step in steps {
            self.write(step).await?;
            self.cx.flush(0).await?;
        }
        Ok(())
    }

    /// The data starts at a whole block, so what shares a block with a step is ours too.
    async fn write(&self, Step { offset, bytes }: Step) -> Result<(), Status> {
        let block = self.child.block_size;
        let skip = usize::try_from(offset % u64::from(block)).expect("less than a block");
        let start = offset - skip as u64;
        let mut blocks = vec![0; (skip + bytes.len()).next_multiple_of(block as usize)];
        if blocks.len() != bytes.len() {
            self.cx.read(0, start, &mut blocks).await?;
        }
        blocks[skip..][..bytes.len()].copy_from_slice(&bytes);
        self.cx.write(0, start, &blocks).await
    }
}

fn list(header: &luks::Header, key_size: usize) -> anyhow::Result<Value> {
    let slots = header.slots()?.into_iter().map(|(slot, it)| Recipe {
        slot,
        kdf: Kdf::new(it.pbkdf, it.salt),
        key_size: it.slot_key_size,
    });
    let luks1_hash = header.luks1_hash()?.map(|hash| hash.name().into());
    Ok(json!(Listing { slots: slots.collect(), key_size, luks1_hash }))
}

fn parse<'a, T: Deserialize<'a>>(params: &'a Value, key: &str) -> anyhow::Result<T> {
    T::deserialize(&params[key]).with_context(|| format!("`{key}`"))
}
