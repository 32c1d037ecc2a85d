//! Opens a file node for the router, making it first if the config says how large.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use serde_json::json;
use vblk_config::{File, format_size};
use vblk_function::control::Making;
use vblk_function::{Geometry, Health};
use vblk_os::file::{self, Locked};
use vblk_router::Event::Removed;

use super::{Event, Supervisor};
use vblk_protocol::{Notice, Order};

/// A dead stack's I/O holds its lock for a moment. Whoever holds it for longer is someone else.
pub const LOCK_WAIT: Duration = Duration::from_secs(5);
pub const LOCK_RETRY: Duration = Duration::from_millis(5);
/// For a dead router's I/O that has outlasted [`LOCK_WAIT`].
const SLOW_RETRY: Duration = Duration::from_millis(250);

pub const OUT_OF_SPACE: &str = "what stores it is out of space";

/// The name that `qemu-img` has for a format, its file endings and its first bytes.
type ImageFormat = (&'static str, &'static [&'static str], &'static [&'static [u8]]);
const IMAGE_FORMATS: [ImageFormat; 3] = [
    ("qcow2", &["qcow2", "qcow"], &[b"QFI\xfb"]),
    ("vmdk", &["vmdk"], &[b"KDMV", b"COWD", b"# Disk DescriptorFile"]),
    ("vhdx", &["vhdx"], &[b"vhdxfile"]),
];

impl Supervisor {
    pub(super) fn start_file(
        &mut self,
        node: usize,
        config: &File,
        now: Instant,
    ) -> anyhow::Result<()> {
        let result = self.open_file(node, config, now);
        // A file that is refused is left to the tools that mend it.
        if result.is_err() && self.nodes[node].exports.is_none() {
            self.nodes[node].file = None;
        }
        result
    }

    fn open_file(&mut self, node: usize, config: &File, now: Instant) -> anyhow::Result<()> {
        let (path, making) = (config.path.display(), self.making(node));
        let writes = self.config.nodes[node].writes;
        let mut fresh = false;
        if let Some(size) =
            config.size.filter(|_| writes && making != Making::Never && !config.path.exists())
        {
            check(config)?;
            file::create(&config.path, |file| file.set_len(size))
                .with_context(|| format!("{path} cannot be made"))?;
            self.say(format!("made {path}, {}, sparse", format_size(size)));
            fresh = true;
        }
        let waits = now < self.router_due.max(self.locks_released) + LOCK_WAIT;
        let state = &mut self.nodes[node];
        // A dead router's write must not land on top of its successor's, however long it takes.
        if state.file.as_ref().is_some_and(file::Pinned::is_in_use) {
            state.not_before = Some(now + if waits { LOCK_RETRY } else { SLOW_RETRY });
            return Ok(());
        }
        // After a router's death, it is the same file that is opened again, not the same name.
        let found = state.file.take().map_or_else(|| file::pin(&config.path), Ok);
        let opened = found.and_then(|found| file::open(state.file.insert(found), writes));
        let Locked { mut file, mut size, fence } = match opened {
            Ok(locked) => locked,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                ensure!(waits, "{path} is in use by another program, or mounted");
                self.nodes[node].not_before = Some(now + LOCK_RETRY);
                return Ok(());
            }
            Err(error)
                if error.kind() == ErrorKind::NotFound && config.size.is_none() && writes =>
            {
                bail!("{path} does not exist (a new file needs a `size`)")
            }
            Err(error) => {
                if error.kind() == ErrorKind::InvalidData {
                    self.suspect_logs_above(node);
                }
                return Err(error).context(format!("{path} cannot be opened"));
            }
        };
        if making == Making::Always || (size == 0 && writes && making == Making::IfBlank) {
            if file.metadata()?.is_file() {
                size = config.size.unwrap_or(size);
                let emptied = file
                    .set_len(0)
                    .and_then(|()| file.set_len(size))
                    .and_then(|()| file.sync_all());
                emptied.with_context(|| format!("{path} cannot be emptied"))?;
            }
            fresh = true;
        } else if let Some(wanted) =
            config.size.filter(|wanted| *wanted != size && making != Making::Never)
        {
            log::warn!(
                "{}: {path} keeps its {size} bytes, though the config says {wanted}{}",
                self.title(node),
                if wanted > size { "; `vblk reload` grows it" } else { "" }
            );
        }
        if !config.declared_raw && self.nodes[node].exports.is_none() {
            refuse_image(&mut file, &config.path)?;
        }
        let alignment = config.direct.then(|| file::bypass_cache(&file)).transpose();
        let alignment =
            alignment.with_context(|| format!("{path} is on a file system without direct I/O"))?;
        let block_size = alignment.unwrap_or(512);
        ensure!(
            block_size.is_power_of_two() && block_size <= 4096,
            "{path} needs blocks of {block_size} bytes, over 4096"
        );
        // What the last block lacks reads as zeros, and a write to that block adds it.
        let size = size.next_multiple_of(block_size.into());
        ensure!(size > 0, "{path} is empty");
        let geometry = Geometry {
            size,
            block_size,
            granularity: 4096,
            read_only: !writes,
            unmaps: writes && file::unmaps(&file),
            fresh,
        };
        self.opened(node, vec![Ok(geometry)], size)?;
        let handles: Vec<_> =
            [file.as_fd()].into_iter().chain(fence.as_ref().map(AsFd::as_fd)).collect();
        self.tell_router(node, &Order::AddFile { node, alignment }, &handles);
        Ok(())
    }

    /// For a file that is found to have lost writes while no pool runs that could hear of it. Leaves
    /// each pool above the note that it would have left itself (`notes.rs` in snap).
    fn suspect_logs_above(&mut self, child: usize) {
        let config = self.config.clone();
        for (parent, node) in config.nodes.iter().enumerate() {
            match node.kind {
                _ if !node.on.iter().any(|edge| edge.node == child) => continue,
                // Its other legs have the writes.
                _ if node.kind.has_copies() && node.on.len() > 1 => continue,
                _ if node.kind.is_pool() => {
                    let notes = &mut self.recorder.record.entry(&config, parent).notes;
                    *notes = json!({"suspect_log": u64::MAX, "damaged": notes["damaged"]});
                }
                _ => {}
            }
            self.suspect_logs_above(parent);
        }
    }

    /// The router has found a file or a driver out of space, or with space again.
    pub(super) fn note_full(&mut self, node: usize, is_full: bool) {
        let title = self.title(node);
        self.nodes[node].lacks_space = is_full;
        if self.nodes[node].health_log.allows(&title) {
            match is_full {
                true => log::warn!("{title}: {}: {OUT_OF_SPACE}", Health::Full),
                false => log::info!("{title}: it has space again"),
            }
        }
    }

    /// The router has no io_uring for this file.
    pub(super) fn note_blocking(&mut self, node: usize, reason: &str) {
        let detail = format!(
            "io_uring is not available ({reason}), so each read and sync holds up the other disks of its worker"
        );
        log::warn!("{}: {detail}", self.title(node));
        self.set_health(node, (Health::Ok, detail));
    }

    /// Has the router close its files. If they went with it, its io_uring would hold their locks
    /// until the kernel gets round to that.
    pub(super) fn let_go_of_files(&mut self, inbox: &Receiver<Event>) {
        let mut open: Vec<_> =
            (0..self.nodes.len()).filter(|it| self.nodes[*it].file.is_some()).collect();
        open.iter().for_each(|&node| self.tell_router(node, &Order::Remove { node }, &[]));
        let deadline = Instant::now() + LOCK_WAIT;
        while self.router.is_some() && !open.is_empty() {
            match inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Router {
                    notice: Some((Notice::Router(Removed { node }), _)), ..
                }) => open.retain(|other| *other != node),
                Ok(Event::Router { notice: None, .. } | Event::Signal) | Err(_) => return,
                Ok(_) => {}
            }
        }
    }

    /// Follows the config's `size` upwards, or a file or device that someone else has grown.
    pub(super) fn grow_file(&mut self, node: usize, config: &File) -> anyhow::Result<bool> {
        let (state, path) = (&self.nodes[node], config.path.display());
        let (Some(pinned), Some([Ok(old)])) = (&state.file, state.exports.as_deref()) else {
            return Ok(false);
        };
        let in_blocks = |length: u64| length.next_multiple_of(old.block_size.into());
        let look = || {
            let mut found = file::peek(pinned, false)?;
            let mut size = found.seek(SeekFrom::End(0))?;
            // One that has been cut short must not be made to look whole.
            let may_grow =
                in_blocks(size) >= old.size && !old.read_only && found.metadata()?.is_file();
            if let Some(wanted) = config.size.filter(|wanted| may_grow && *wanted > size) {
                file::peek(pinned, true)?.set_len(wanted)?;
                size = wanted;
            }
            io::Result::Ok(size)
        };
        let length = look().with_context(|| format!("{path} cannot be grown"))?;
        let size = in_blocks(length);
        let (geometry, has_grown) = (Geometry { size, ..*old }, size > old.size);
        if has_grown {
            self.opened(node, vec![Ok(geometry)], size)?;
            self.tell_router(node, &Order::Grown { node, size: length }, &[]);
        } else if let Some(wanted) = config.size.filter(|wanted| *wanted != length) {
            self.say(format!("{path} keeps its {length} bytes, though the config says {wanted}"));
        }
        Ok(has_grown)
    }
}

/// Whether the file is there, or could be made.
pub fn check(config: &File) -> anyhow::Result<()> {
    let (path, folder) = (config.path.display(), config.path.parent().unwrap_or(Path::new("/")));
    ensure!(
        config.size.is_some() || config.path.exists(),
        "{path} does not exist (a new file needs a `size`)"
    );
    ensure!(
        folder.is_dir(),
        "{path} cannot be made: the folder {} does not exist",
        folder.display()
    );
    Ok(())
}

/// A guest can write any first bytes to a raw disk, so they alone prove nothing.
fn refuse_image(file: &mut std::fs::File, path: &Path) -> anyhow::Result<()> {
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let Some((format, _, magics)) =
        IMAGE_FORMATS.iter().find(|(_, endings, _)| endings.iter().any(|it| ending == *it))
    else {
        return Ok(());
    };
    let mut first = Vec::new();
    file.rewind()?;
    io::copy(&mut file.take(512), &mut first)?;
    let [from, to] =
        [path, &path.with_extension("img")].map(|path| super::quoted(&path.to_string_lossy()));
    ensure!(
        !magics.iter().any(|magic| first.starts_with(magic)),
        "{} is a {format} image, and files must be raw: `qemu-img convert -f {format} -O raw {from} {to}` converts it",
        path.display()
    );
    Ok(())
}
