//! Comes by the volume key: from a predecessor, from the key file, from a LUKS header, or by
//! making one.

use anyhow::{Context as _, anyhow, bail, ensure};
use vblk_function::control::{Locked, Making, NeedsKey};
use vblk_function::process::hashing::wait_for_turn;
use vblk_function::{Context, Geometry, Op, Start, store};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::{Zeroize, Zeroizing};

use crate::luks::{self, Hash, Header, Pbkdf, Version, Volume};
use crate::xts::Xts;
use crate::{Settings, keys, passphrase};

/// How far into a device the header of an earlier format may reach.
const OLD_HEADER: u64 = Version::Luks2.data_offset();

/// An unlocked volume, left in the keep so that a restart does not wait for the passphrase hash.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Kept {
    key: [u8; 64],
    key_len: u32,
    sector_size: u32,
    data_offset: u64,
    /// Zero for "to the end".
    data_size: u64,
    first_tweak: u64,
    /// What the record knows the volume by, padded with zeros.
    identity: [u8; 256],
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.key.zeroize();
    }
}

/// Set after the rest, so that a kill in between leaves nothing half kept.
const IS_KEPT: usize = size_of::<Kept>();

pub fn recall(cx: &Context) -> Option<Volume> {
    if cx.keep().load::<u8>(IS_KEPT) == 0 {
        return None;
    }
    let kept: Kept = cx.keep().load(0);
    Some(Volume {
        key: Zeroizing::new(kept.key.get(..kept.key_len as usize)?.to_vec()),
        data_offset: kept.data_offset,
        data_size: Some(kept.data_size).filter(|size| *size != 0),
        sector_size: kept.sector_size,
        first_tweak: kept.first_tweak,
    })
}

fn recall_identity(cx: &Context) -> String {
    let identity: [u8; 256] = cx.keep().load(std::mem::offset_of!(Kept, identity));
    String::from_utf8_lossy(&identity).trim_end_matches('\0').to_owned()
}

fn remember(cx: &Context, volume: &Volume, identity: &str) -> anyhow::Result<()> {
    let mut kept = Kept::new_zeroed();
    kept.key[..volume.key.len()].copy_from_slice(&volume.key);
    kept.identity[..identity.len()].copy_from_slice(identity.as_bytes());
    kept.key_len = volume.key.len().try_into()?;
    kept.sector_size = volume.sector_size;
    kept.data_offset = volume.data_offset;
    kept.data_size = volume.data_size.unwrap_or(0);
    kept.first_tweak = volume.first_tweak;
    cx.keep().store(0, &kept);
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    cx.keep().store(IS_KEPT, &1u8);
    Ok(())
}

/// Returns the volume, and the version of its header if that has just been made.
pub async fn volume(
    cx: &Context,
    start: &Start,
    settings: &Settings,
) -> anyhow::Result<(Volume, Option<Version>)> {
    let secret = cx.take_secret();
    let (name, child) = start.only_child()?;
    if let Some(volume) = recall(cx) {
        check_settings(settings, &volume, name)?;
        // The predecessor may have died before the record heard of it.
        store::recognise(cx, start, recall_identity(cx))?;
        return Ok((volume, None));
    }
    let sector_size = settings.sector_size.unwrap_or(child.block_size);
    ensure!(
        sector_size >= child.block_size,
        "sector_size = {sector_size} is less than the {}-byte blocks of {name}",
        child.block_size
    );
    let opening = Opening { cx, start, settings, name, child, sector_size };
    // A volume is never used while the marker stands, even if its second header is whole.
    let anew = start.making == Making::Always || is_half_made(cx).await;
    let read = async |offset, into: &mut [u8]| opening.read(offset, into).await;
    let header = if anew { Ok(None) } else { luks::find(read, child.size).await };
    let ((volume, identity), made) = match header.context(name.to_owned())? {
        Some(_) if settings.plain => {
            bail!("{name} has a LUKS header, which format = \"plain\" would overwrite")
        }
        None if settings.plain => (opening.plain(secret).await?, None),
        Some(header) => (opening.unlock(&header, secret).await?, None),
        None => {
            let options = options(settings, sector_size)?;
            (opening.make(options, secret, anew).await?, Some(options.version))
        }
    };
    remember(cx, &volume, &identity)?;
    Ok((volume, made))
}

type Secret = Option<Zeroizing<Vec<u8>>>;

/// A first start. Each way to open gives the volume, and the identity that the record has accepted.
struct Opening<'a> {
    cx: &'a Context,
    start: &'a Start,
    settings: &'a Settings,
    /// The child's.
    name: &'a str,
    child: Geometry,
    /// For a volume that has no header to say.
    sector_size: u32,
}

impl Opening<'_> {
    async fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), String> {
        self.cx.read(0, offset, into).await.map_err(|status| status.to_string())
    }

    fn key_file(&self) -> &str {
        self.cx.situation().key_name.as_deref().unwrap_or("the passphrase")
    }

    fn missing_key(&self) -> anyhow::Error {
        match &self.cx.situation().key_name {
            Some(path) => anyhow!("its key file {path} is missing; put it back from a backup"),
            None => Locked.into(),
        }
    }

    fn recognise_luks(&self, uuid: &str) -> anyhow::Result<String> {
        let identity = format!("the LUKS volume {uuid}");
        store::recognise(self.cx, self.start, identity.clone())?;
        Ok(identity)
    }

    async fn plain(&self, secret: Secret) -> anyhow::Result<(Volume, String)> {
        let Self { cx, start, child, sector_size, .. } = *self;
        let key = secret.ok_or_else(|| self.missing_key())?;
        ensure!(
            matches!(key.len(), 32 | 64),
            "{} has {} bytes, but a plain key has 32 or 64{}",
            self.key_file(),
            key.len(),
            passphrase::hint(&key)
        );
        // Any key and any sector size "open" a plain volume, so only the record can tell. It gets
        // 16 bits, which single out no key, of a hash that is slower than a guess at the data.
        let check = keys::plain_hash(&key)?;
        let identity = format!(
            "a plain volume with sector_size = {sector_size} and a key with the check value {:02x}{:02x}",
            check[0], check[1]
        );
        store::recognise(cx, start, identity.clone())
            .with_context(|| format!("{} or its sector size has changed", self.key_file()))?;
        if start.making == Making::Always {
            // A faulty cipher is found out before anything is destroyed.
            Xts::new(&key)?;
            cx.request(Op::Unmap, 0, 0, child.size.min(OLD_HEADER)).await?;
            cx.flush(0).await?;
        }
        Ok((Volume { key, data_offset: 0, data_size: None, sector_size, first_tweak: 0 }, identity))
    }

    async fn unlock(&self, header: &Header, secret: Secret) -> anyhow::Result<(Volume, String)> {
        let Self { name, settings, .. } = *self;
        let read = async |offset, into: &mut [u8]| self.read(offset, into).await;
        if header.lacks_its_twin()
            && let Some(found) = luks::foreign_signature(read, self.child.size).await
        {
            bail!(
                "{name} holds {found}, beside what is left of a LUKS2 header; if the LUKS volume \
                 is the one to keep, `cryptsetup repair` mends it"
            );
        }
        let identity = self.recognise_luks(&header.uuid())?;
        let passphrase = secret.ok_or_else(|| self.missing_key())?;
        let live = keys::live_slots(header, settings.live_header.as_ref()).await;
        let unlocked = match &live {
            Some((live, excerpt)) => {
                let read = async |offset, into: &mut [u8]| excerpt.read(offset, into);
                let unlocked = live.unlock_in_turn(read, &passphrase, wait_for_turn).await;
                unlocked
                    .and_then(|Volume { key, .. }| Ok(Volume { key, ..header.locked_volume()? }))
            }
            None => header.unlock_in_turn(read, &passphrase, wait_for_turn).await,
        };
        let volume = unlocked.map_err(|error| match error {
            luks::Error::WrongKey if self.cx.situation().key_name.is_none() => Locked.into(),
            luks::Error::WrongKey => {
                let rule = "; a snapshot opens with the passphrases that its volume has today";
                let rule = if live.is_some() { rule } else { "" };
                let hint = passphrase::hint(&passphrase);
                anyhow!("{} opens no key slot on {name}{hint}{rule}", self.key_file())
            }
            error => anyhow!("{name}: {error}"),
        })?;
        check_settings(settings, &volume, name)?;
        Ok((volume, identity))
    }

    async fn make(
        &self,
        mut options: luks::Options,
        secret: Secret,
        anew: bool,
    ) -> anyhow::Result<(Volume, String)> {
        let Self { cx, start, name, child, .. } = *self;
        let (version, room) = (options.version.name(), options.version.data_offset());
        ensure!(
            child.size > room,
            "{name} is too small: a {version} header takes {} MiB",
            room >> 20
        );
        // This refuses a volume that the record knows, before any key file is generated for it.
        let blank = store::check_blank(cx, start, 0, child).await;
        blank.with_context(|| format!("{name} has no LUKS header"))?;
        let passphrase = secret.ok_or(NeedsKey)?;
        passphrase::check_new(&format!("its key file {}", self.key_file()), &passphrase)?;
        options.pbkdf = passphrase::pbkdf_for(&passphrase, options.pbkdf);
        let turn = wait_for_turn(options.pbkdf.memory());
        let (volume, image) = luks::format(&options, &passphrase, |bytes| cx.random(bytes))?;
        drop(turn);
        let written = write_image(cx, child, anew, &image).await;
        written.with_context(|| format!("writing a LUKS header to {name} failed"))?;
        Ok((volume, self.recognise_luks(&luks::uuid_of(&image))?))
    }
}

/// A successor or an update may bring other settings than the volume was opened with.
pub fn check_settings(settings: &Settings, volume: &Volume, name: &str) -> anyhow::Result<()> {
    ensure!(
        settings.plain == volume.is_plain(),
        "its `format` cannot change between plain and LUKS while {name} is open"
    );
    if let Some(wanted) = settings.sector_size.filter(|size| *size != volume.sector_size) {
        bail!("sector_size = {wanted}, but {name} was made with {}", volume.sector_size);
    }
    Ok(())
}

fn options(settings: &Settings, sector_size: u32) -> anyhow::Result<luks::Options> {
    let (version, usual) = match settings.luks1 {
        true => (Version::Luks1, Pbkdf::pbkdf2(Hash::Sha256)),
        false => (Version::Luks2, Pbkdf::default()),
    };
    let pbkdf = settings.pbkdf.as_deref().map_or(Ok(usual), str::parse)?;
    let pbkdf = settings.iterations.map_or(Ok(pbkdf), |count| pbkdf.with_iterations(count))?;
    Ok(luks::Options { version, sector_size, pbkdf })
}

async fn is_half_made(cx: &Context) -> bool {
    let mut first = [0; 4096];
    cx.read(0, 0, &mut first).await.is_ok() && store::is_marker(&first)
}

async fn write_image(
    cx: &Context,
    child: Geometry,
    anew: bool,
    image: &[u8],
) -> anyhow::Result<()> {
    store::write_marker(cx, 0, child).await?;
    if anew {
        // An older header's key slots and second copy may be anywhere in here.
        let end = child.size.min(OLD_HEADER);
        cx.request(Op::Unmap, 0, store::BLOCK_BYTES, end - store::BLOCK_BYTES).await?;
    }
    // The marker goes last, and by itself: all else is there when the magic is.
    let (first, rest) = image.split_at(child.block_size as usize);
    for (offset, part) in [(first.len() as u64, rest), (0, first)] {
        cx.write(0, offset, part).await?;
        cx.flush(0).await?;
    }
    Ok(())
}
