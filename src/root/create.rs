//! Makes the drives of a root, on Linux, from an image that Redox's installer has made.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail, ensure};
use clap::Subcommand;
use serde_json::{Value, json};
use vblk_config::{Config, format_size, parse_size};
use vblk_function::Health;
use vblk_image::drive::{self, Boot};
use vblk_supervisor::{self as supervisor, Job, Passphrase, Status, control, terminal};
use vblk_vdisk::{Client, Op, Request};
use zeroize::Zeroizing;

use super::{ABOVE_THE_POOL, CONFIG, copies_that_fit, whole_copy_at};
use crate::client::{confirm, find, misuse};
use crate::progress::Line;
use crate::render::print;

const MIB: u64 = 1 << 20;
const LUKS_HEADER: u64 = 16 * MIB;
/// The mirror's header, and the pool's.
const LEG_OVERHEAD: u64 = 16 * MIB;
const DEFAULT_SNAPSHOTS: u64 = 3;

#[derive(Subcommand)]
pub enum Command {
    /// Make two drives that boot a copy of a Redox image, encrypted and mirrored
    Create {
        /// From Redox's installer, with the package vblk in it
        image: PathBuf,
        /// Two block devices or image files; a file that does not exist is made
        #[arg(num_args = 2, required = true, value_name = "DRIVE")]
        drives: Vec<PathBuf>,
        /// The size of the files that are made [default: room for three snapshots]
        #[arg(long, value_parser = parse_size)]
        size: Option<u64>,
        /// Take the passphrase from this file's one line, and not from the terminal
        #[arg(long, value_name = "FILE")]
        key_file: Option<PathBuf>,
        /// Do not ask before drives that exist are erased
        #[arg(long)]
        yes: bool,
    },
    /// Prepare a drive to take the place of a root's drive that is lost
    AddDrive {
        /// The drive that remains, which is only read
        good: PathBuf,
        /// A block device or an image file; a file that does not exist is made
        new: PathBuf,
        /// Do not ask before a drive that exists is erased
        #[arg(long)]
        yes: bool,
    },
}

fn named<T>(path: &Path, result: anyhow::Result<T>) -> anyhow::Result<T> {
    result.with_context(|| format!("{} cannot be used", path.display()))
}

/// A drive that nothing has been written to yet. `file` is `None` if it is still to be made.
struct Drive<'a> {
    path: &'a Path,
    file: Option<File>,
    size: u64,
}

impl<'a> Drive<'a> {
    /// Refuses a drive that is in use.
    fn find(path: &'a Path, size_if_new: u64) -> anyhow::Result<Self> {
        let find = || {
            if !fs::exists(path)? {
                ensure!(!path.starts_with("/dev"), "there is no such device");
                ensure!(
                    std::path::absolute(path)?.parent().is_some_and(Path::is_dir),
                    "its folder does not exist"
                );
                return Ok(Self { path, file: None, size: size_if_new });
            }
            let mut pinned = vblk_os::file::pin(path)?;
            let size = vblk_os::file::open(&mut pinned, true)
                .context("it is in use, or cannot be written")?
                .size;
            Ok(Self { path, file: Some(File::options().read(true).write(true).open(path)?), size })
        };
        named(path, find())
    }

    fn write(self, boot: &Boot, leg_len: u64) -> anyhow::Result<()> {
        let write = || {
            let make = || {
                let file = File::options()
                    .read(true)
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(self.path)?;
                file.set_len(self.size).map(|()| file)
            };
            boot.write(&self.file.map_or_else(make, Ok)?, leg_len)
        };
        named(self.path, write())
    }
}

fn ensure_distinct(paths: &[&Path]) -> anyhow::Result<()> {
    let identity = |path: &Path| match path.metadata() {
        Ok(it) if it.rdev() != 0 => Ok((it.rdev(), 0)),
        Ok(it) => Ok((it.dev(), it.ino())),
        Err(_) => Err(path
            .with_file_name(".")
            .canonicalize()
            .unwrap_or_default()
            .join(path.file_name().unwrap_or_default())),
    };
    for (index, path) in paths.iter().enumerate() {
        if let Some(other) = paths[..index].iter().find(|other| identity(other) == identity(path)) {
            return Err(misuse(format!("{} and {} are the same", other.display(), path.display())));
        }
    }
    Ok(())
}

fn confirm_erasing(drives: &[Drive], yes: bool) -> anyhow::Result<()> {
    let mut existing = drives.iter().filter(|drive| drive.file.is_some()).peekable();
    let is_harmless = existing.peek().is_none();
    existing.for_each(|it| {
        eprintln!(
            "This destroys all that is stored on {} ({}).",
            it.path.display(),
            format_size(it.size)
        )
    });
    confirm(yes || is_harmless)
}

/// It will be typed on a console, so a line's end cannot be a part of it.
fn passphrase(key_file: Option<&Path>) -> anyhow::Result<Passphrase> {
    let mut bytes = match key_file {
        Some(path) => Zeroizing::new(named(path, fs::read(path).map_err(Into::into))?),
        None => {
            let (_hidden, prompt) =
                terminal::open().context("without a terminal, give --key-file")?;
            prompt.ask_new("New passphrase for the root")?
        }
    };
    for end in [b'\n', b'\r'] {
        bytes.pop_if(|last| *last == end);
    }
    ensure!(!bytes.is_empty(), "the passphrase is empty");
    let can_be_typed = str::from_utf8(&bytes)
        .is_ok_and(|it| !it.contains(char::is_control) && !it.starts_with('\u{feff}'));
    ensure!(
        can_be_typed && bytes.len() <= 4096,
        "the passphrase will be typed at each boot, so it must be one line of UTF-8, without tabs or a byte order mark"
    );
    Ok(Passphrase { name: "the passphrase".into(), bytes: bytes.into() })
}

fn write_config(
    folder: &Path,
    drives: &[PathBuf],
    leg: Range<u64>,
    volume: u64,
) -> anyhow::Result<Config> {
    let mut text = String::new();
    for (path, name) in drives.iter().zip(["a", "b"]) {
        // By a link, so that the config needs no quoting.
        std::os::unix::fs::symlink(std::path::absolute(path)?, folder.join(name))?;
        let (offset, size) = (leg.start, leg.end - leg.start);
        text += &format!(
            "file.{name}.path = '{name}'\nslice.leg-{name} = {{ on = '{name}', offset = {offset}, size = {size} }}\n"
        );
    }
    text += &format!(
        "mirror.drives.on = ['leg-a', 'leg-b']\n[snap.pool]\non = 'drives'\n\
         volumes = {{ root = {volume}, rollback = '1M' }}\n{ABOVE_THE_POOL}vdisk = 'root.vdisk'\n"
    );
    fs::write(folder.join("root.toml"), text)?;
    Ok(Config::load(&folder.join("root.toml"), vblk_kinds::ALL)?)
}

fn copy(image: &File, system: Range<u64>, socket: &Path) -> anyhow::Result<()> {
    let (mut disk, mut bytes) = (Client::open(socket)?, vec![0u8; 8 << 20]);
    let mut carry_out = |request: Request, data: &[u8]| -> anyhow::Result<()> {
        let mut status = vblk_vdisk::Status::Ok;
        disk.pool().write(0, data);
        disk.submit(request)?;
        disk.wait(|_, answer| status = answer)?;
        status.result().map_err(|status| anyhow!("the drives cannot be written: {status}"))
    };
    for at in system.clone().step_by(bytes.len()) {
        bytes.truncate((system.end - at).try_into().unwrap_or(usize::MAX));
        image.read_exact_at(&mut bytes, at)?;
        carry_out(
            Request {
                tag: 0,
                op: Op::Write,
                offset: at - system.start,
                len: bytes.len() as u64,
                buffer: 0,
            },
            &bytes,
        )?;
    }
    carry_out(Request::flush(0), &[])
}

/// Until then, only one of the drives could boot alone.
fn wait_for_the_mirror(server: &control::Server) -> anyhow::Result<()> {
    let line = Line::default();
    loop {
        let status: Status = serde_json::from_value(server.call("status", &Value::Null)?)?;
        let mirror = find(&status, "drives", "mirror")?;
        match mirror.state {
            Health::Ok => return Ok(()),
            Health::Resyncing => line.show(mirror),
            state => bail!("the mirror is {state}: {}", mirror.detail),
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn create(
    image: &Path,
    paths: &[PathBuf],
    wanted: Option<u64>,
    key_file: Option<&Path>,
    yes: bool,
) -> anyhow::Result<()> {
    ensure_distinct(&[image, &paths[0], &paths[1]])?;
    let boot = named(image, Boot::of_image(image))?;
    let source = File::open(image)?;
    let system = drive::system_partition(&source)?;
    let volume = LUKS_HEADER + system.end - system.start;
    let size_for = |copies: u64| {
        boot.overhead()
            + LEG_OVERHEAD
            + (copies * (volume + volume / 32 + 8 * MIB)).next_multiple_of(MIB)
    };
    let if_new = wanted.unwrap_or_else(|| size_for(DEFAULT_SNAPSHOTS + 1)) / MIB * MIB;
    let drives = [Drive::find(&paths[0], if_new)?, Drive::find(&paths[1], if_new)?];
    for Drive { path, size, .. } in &drives {
        let [size_text, least] = [*size, size_for(1)].map(format_size);
        ensure!(
            wanted.is_none() || *size >= if_new,
            "{} exists, and has {size_text}; --size is only for a file that is to be made",
            path.display()
        );
        ensure!(
            *size >= size_for(1),
            "{} has {size_text}, and this image needs {least}",
            path.display()
        );
    }
    let leg_len = (drives[0].size.min(drives[1].size) - boot.overhead()) / MIB * MIB;
    confirm_erasing(&drives, yes)?;
    let passphrase = Some(passphrase(key_file)?);

    let folder = tempfile::tempdir()?;
    let config =
        write_config(folder.path(), paths, boot.leg_start()..boot.leg_start() + leg_len, volume)?;
    drives.into_iter().try_for_each(|drive| drive.write(&boot, leg_len))?;
    let stores = ["drives", "pool", "secret"].iter().filter_map(|name| config.find(name)).collect();
    log::set_max_level(log::LevelFilter::Warn);
    supervisor::run_bare(config.clone(), Job::Format(stores), passphrase.clone())?;
    let fill = |server: &control::Server| -> anyhow::Result<u64> {
        copy(&source, system, &folder.path().join("root.vdisk"))?;
        wait_for_the_mirror(server)?;
        Ok(server.call("snap.list", &json!({"pool": "pool"}))?[0]["capacity"].as_u64().unwrap_or(0))
    };
    let capacity = supervisor::open_for(fill, |server| {
        supervisor::run_bare(config, Job::Fill { server }, passphrase)
    })?;
    let snapshots = copies_that_fit(capacity, volume).saturating_sub(1);
    print(&format!(
        "{} and {} are ready to boot, with room for {snapshots} snapshots\n",
        paths[0].display(),
        paths[1].display()
    ))
}

fn add_drive(good: &Path, new: &Path, yes: bool) -> anyhow::Result<()> {
    ensure_distinct(&[good, new])?;
    let source = named(good, File::open(good).map_err(Into::into))?;
    let (boot, leg_len) = named(good, Boot::of_drive(&source))?;
    let mirror = whole_copy_at(&source, boot.leg_start()).with_context(|| {
        format!("{} has no whole copy of a root; give the drive that remains first", good.display())
    })?;
    ensure!(
        File::open(new).ok().and_then(|it| whole_copy_at(&it, boot.leg_start())) != Some(mirror),
        "{} has a whole copy of this root, which may be the newer one; boot with both drives",
        new.display()
    );
    let needed = boot.overhead() + leg_len;
    let drive = [Drive::find(new, needed)?];
    let [size, least] = [drive[0].size, needed].map(format_size);
    ensure!(drive[0].size >= needed, "{} has {size}, and needs {least}", new.display());
    confirm_erasing(&drive, yes)?;
    drive.into_iter().try_for_each(|drive| drive.write(&boot, leg_len))?;
    print(&format!(
        "boot with both drives; if `vblk -c {CONFIG} status` then shows a leg of `drives` as out, \
         run `vblk -c {CONFIG} reload --overwrite LEG`\n"
    ))
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { image, drives, size, key_file, yes } => {
            create(&image, &drives, size, key_file.as_deref(), yes)
        }
        Command::AddDrive { good, new, yes } => add_drive(&good, &new, yes),
    }
}
