//! Comes by the volume key: from a predecessor, from the key file, from a LUKS header, or by
//! making one.

use anyhow::{Context as _, anyhow, bail, ensure};
use vblk_function::control::{Locked, Making, NeedsKey};
use vblk_function::process::generated::is_generated;
use vblk_function::{Context, Geometry, Op, Start, store};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};
use zeroize::{Zeroize, Zeroizing};

use crate::Settings;
use crate::luks::{self, Hash, Pbkdf, Version, Volume};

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

fn remember(cx: &Context, volume: &Volume) -> anyhow::Result<()> {
    let mut kept = Kept::new_zeroed();
    kept.key[..volume.key.len()].copy_from_slice(&volume.key);
    (kept.key_len, kept.sector_size) = (volume.key.len().try_into()?, volume.sector_size);
    (kept.data_offset, kept.data_size) = (volume.data_offset, volume.data_size.unwrap_or(0));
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
        return Ok((volume, None));
    }
    let key_file = settings.key_file.as_deref().unwrap_or("the passphrase");
    let missing = || match settings.key_file {
        Some(_) => anyhow!("its key file {key_file} is missing; put it back from a backup"),
        None => Locked.into(),
    };
    let sector_size = settings.sector_size.unwrap_or(child.block_size);
    ensure!(
        sector_size >= child.block_size,
        "sector_size = {sector_size} is less than the {}-byte blocks of {name}",
        child.block_size
    );
    let read =
        async |offset, into: &mut [u8]| cx.read(0, offset, into).await.map_err(|e| e.to_string());
    // A volume is never used while the marker stands, even if its second header is whole.
    let anew = start.making == Making::Always || is_half_made(cx).await;
    let header = if anew { Ok(None) } else { luks::find(read, child.size).await };
    let (volume, made) = match header {
        // Any key "opens" a plain volume, so this is the one mistake that can be caught.
        Ok(Some(_)) if settings.plain => {
            bail!("{name} has a LUKS header, which format = \"plain\" would overwrite")
        }
        Err(error) => bail!("{name}: {error}"),
        Ok(None) if settings.plain => {
            let key = secret.ok_or_else(missing)?;
            let len = key.len();
            ensure!(
                matches!(len, 32 | 64),
                "{key_file} has {len} bytes, but a plain key has 32 or 64"
            );
            if start.making == Making::Always {
                cx.request(Op::Unmap, 0, 0, child.size.min(OLD_HEADER)).await?;
                cx.flush(0).await?;
            }
            (Volume { key, data_offset: 0, data_size: None, sector_size, first_tweak: 0 }, None)
        }
        Ok(Some(header)) => {
            let passphrase = secret.ok_or_else(missing)?;
            let volume = header.unlock(read, &passphrase).await.map_err(|error| match error {
                luks::Error::WrongKey if settings.key_file.is_none() => Locked.into(),
                luks::Error::WrongKey => {
                    let newline = " (the file ends in a newline: was that meant?)";
                    let hint = if passphrase.ends_with(b"\n") { newline } else { "" };
                    anyhow!("{key_file} opens no key slot on {name}{hint}")
                }
                error => anyhow!("{name}: {error}"),
            })?;
            check_settings(settings, &volume, name)?;
            (volume, None)
        }
        Ok(None) => {
            let mut options = options(settings, sector_size)?;
            let (version, room) = (options.version.name(), options.version.data_offset());
            ensure!(
                child.size > room,
                "{name} is too small: a {version} header takes {} MiB",
                room >> 20
            );
            let blank = store::check_blank(cx, start, 0, child).await;
            blank.with_context(|| format!("{name} has no LUKS header"))?;
            let passphrase = secret.ok_or(NeedsKey)?;
            ensure!(!passphrase.is_empty(), "its key file {key_file} is empty");
            if is_generated(&passphrase) {
                options.pbkdf = Pbkdf::least(Hash::Sha256);
            }
            let (volume, image) = luks::format(&options, &passphrase, |bytes| cx.random(bytes))?;
            let written = write_image(cx, child, anew, &image).await;
            written.with_context(|| format!("writing a LUKS header to {name} failed"))?;
            (volume, Some(options.version))
        }
    };
    remember(cx, &volume)?;
    Ok((volume, made))
}

/// A successor may have been given other settings than the volume was opened with.
fn check_settings(settings: &Settings, volume: &Volume, name: &str) -> anyhow::Result<()> {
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
