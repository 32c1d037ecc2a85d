//! Gives each path, drive and listening address one use. A new socket replaces what is at its path,
//! and a guest overwrites a file, so a clash could destroy data.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::error::{Fault, quote};
use crate::graph::{Address, Config, Kind, Nvme, Remote, Target};
use crate::kinds::Draft;
use crate::net;
use crate::table::{Entry, Table};

/// How many links Linux follows in one path.
const MAX_LINKS: u32 = 40;
/// The keys whose files are only read. Clones of an encrypted volume share a key, for one.
const SHARED: [&str; 3] = ["key_file", "exec", "classifier"];

pub(crate) fn check(config: &Config, drafts: &[Draft]) -> Result<(), Fault> {
    let mut claims = Claims {
        own: [
            (Identity::of(&config.path), "the config itself"),
            (Identity::of(&config.run_dir), "the run directory"),
            (Identity::of(&config.control_socket()), "the control socket"),
        ],
        paths: HashMap::new(),
        addresses: Vec::new(),
        drives: HashMap::new(),
        uuids: HashMap::new(),
        targets: HashMap::new(),
    };
    for Draft { table, kind, .. } in drafts {
        let by =
            |key| Claim { table, entry: table.get(key).expect("the value came from this key") };
        match kind {
            Kind::File(file) => claims.path(&file.path, by("path"))?,
            Kind::Nvme(Nvme { pci }) => {
                if let Some(first) = claims.drives.insert(pci, by("pci")) {
                    let help = format!(
                        "keep one, and name its namespaces, as in \"{}/2\"",
                        first.table.name
                    );
                    return Err(by("pci").clash(first, pci).help(help));
                }
            }
            Kind::Remote(Remote { target: Target::Scheme(path), .. }) => {
                claims.path(path, by("url"))?
            }
            Kind::Remote(Remote { target, url, .. }) => {
                if let Some(first) = claims.targets.insert(target, by("url")) {
                    return Err(by("url").clash(first, url).help("keep one of the two nodes"));
                }
            }

            Kind::Layer(_) => {
                if let Some(path) = kind.key_file() {
                    claims.path(path, by("key_file"))?;
                }
            }
            Kind::Disk(disk) => {
                for (path, key) in [
                    (&disk.vhost_user, "vhost_user"),
                    (&disk.vfio_user, "vfio_user"),
                    (&disk.vdisk, "vdisk"),
                    (&disk.classifier, "classifier"),
                ] {
                    path.iter().try_for_each(|path| claims.path(path, by(key)))?;
                }
                if let Some(address) = disk.nvme_tcp {
                    claims.address(address, by("nvme_tcp"))?;
                }
                if let Some(first) =
                    disk.uuid.and_then(|uuid| claims.uuids.insert(uuid, by("uuid")))
                {
                    return Err(by("uuid")
                        .clash(first, "this")
                        .help("a host would take them for one disk"));
                }
                match &disk.nbd {
                    Some(Address::Unix(path)) => claims.path(path, by("nbd"))?,
                    Some(Address::Tcp(address)) => claims.address(*address, by("nbd"))?,
                    None => {}
                }
            }
            Kind::Function(function) => claims.path(&function.exec, by("exec"))?,
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Claim<'a> {
    table: &'a Table<'a>,
    entry: &'a Entry<'a>,
}

impl Claim<'_> {
    fn clash(self, first: Self, what: &str) -> Fault {
        let Self { table, entry } = first;
        let role = format!("the `{}` of {} `{}`", entry.key, table.kind, table.name);
        (self.entry.fault(format!("{what} is already {role}"))).also(&entry.span, "used here too")
    }
}

struct Claims<'a> {
    own: [(Identity, &'static str); 3],
    paths: HashMap<Identity, Claim<'a>>,
    addresses: Vec<(SocketAddr, Claim<'a>)>,
    drives: HashMap<&'a str, Claim<'a>>,
    uuids: HashMap<u128, Claim<'a>>,
    targets: HashMap<&'a Target, Claim<'a>>,
}

impl<'a> Claims<'a> {
    fn path(&mut self, path: &Path, claim: Claim<'a>) -> Result<(), Fault> {
        let (identity, shown) = (Identity::of(path), quote(&path.to_string_lossy()));
        let help = format!("give `{}` a path of its own", claim.entry.key);
        if let Some((_, role)) = self.own.iter().find(|(own, _)| *own == identity) {
            return Err(claim.entry.fault(format!("{shown} is {role}")).help(help));
        }
        match self.paths.insert(identity, claim) {
            Some(first)
                if first.entry.key != claim.entry.key || !SHARED.contains(&first.entry.key) =>
            {
                Err(claim.clash(first, &shown).help(help))
            }
            _ => Ok(()),
        }
    }

    fn address(&mut self, address: SocketAddr, claim: Claim<'a>) -> Result<(), Fault> {
        if let Some(&(_, first)) = self.addresses.iter().find(|(a, _)| net::overlap(*a, address)) {
            return Err(claim.clash(first, &address.to_string()).help("choose another port"));
        }
        self.addresses.push((address, claim));
        Ok(())
    }
}

/// Equal for any two paths to one file, whether or not it exists yet.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Path(PathBuf),
    /// Device and inode. For hard links only, since not every Redox scheme numbers its files.
    Inode(u64, u64),
}

impl Identity {
    fn of(path: &Path) -> Self {
        // Asking a disk scheme would open the disk, which keeps its driver's other clients out.
        if path.to_string_lossy().starts_with("/scheme/disk.") {
            return Self::Path(path.components().collect());
        }
        match path.metadata() {
            Ok(file) if file.is_file() && file.nlink() > 1 => Self::Inode(file.dev(), file.ino()),
            _ => Self::Path(follow(path, &mut { MAX_LINKS })),
        }
    }
}

/// Like `canonicalize`, but also for what is missing, and through links that dangle.
fn follow(path: &Path, links_left: &mut u32) -> PathBuf {
    let mut real = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(part);
        if let (Ok(target), 1..) = (real.read_link(), *links_left) {
            *links_left -= 1;
            real.pop();
            real = follow(&real.join(target), links_left);
        }
    }
    real
}
