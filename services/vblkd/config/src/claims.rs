//! Gives each path, drive and listening address one use. A new socket replaces what is at its path,
//! and a guest overwrites a file, so a clash could destroy data.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::config::Config;
use crate::error::{Error, Fault, Span, quote};
use crate::graph::{Address, Kind, Nvme, Remote, Target};
use crate::identity::{Identity, Resolver};
use crate::net;
use crate::paths::fragment_name;
use crate::source::Declaration;
use crate::table::Table;

/// The keys whose files are only read. Clones of an encrypted volume share a key, for one.
const SHARED: [&str; 3] = ["key_file", "exec", "classifier"];

/// Something that one key of a node takes for itself.
#[derive(Debug)]
pub(crate) struct Claim {
    key: &'static str,
    /// Where the key's value is.
    span: Span,
    thing: Thing,
    /// What messages call the thing.
    shown: String,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Thing {
    Path(Identity),
    Address(SocketAddr),
    Drive(String),
    Uuid(u128),
    Target(Target),
}

/// What a node takes. This is the only step of loading that looks at the paths that a config names.
pub(crate) fn of(kind: &Kind, table: &Table, resolver: &mut Resolver) -> Vec<Claim> {
    let mut path =
        |path: &Path| (Thing::Path(resolver.identity(path)), quote(&path.to_string_lossy()));
    let address = |address: SocketAddr| (Thing::Address(address), address.to_string());
    let things = match kind {
        Kind::File(file) => vec![("path", Some(path(&file.path)))],
        Kind::Nvme(Nvme { pci }) => vec![("pci", Some((Thing::Drive(pci.clone()), pci.clone())))],
        Kind::Remote(Remote { target: Target::Scheme(it), .. }) => vec![("url", Some(path(it)))],
        Kind::Remote(Remote { target, url, .. }) => {
            vec![("url", Some((Thing::Target(target.clone()), url.clone())))]
        }
        Kind::Layer(_) => vec![("key_file", kind.key_file().map(path))],
        Kind::Function(function) => vec![("exec", Some(path(&function.exec)))],
        Kind::Disk(disk) => vec![
            ("vhost_user", disk.vhost_user.as_deref().map(&mut path)),
            ("vfio_user", disk.vfio_user.as_deref().map(&mut path)),
            ("vdisk", disk.vdisk.as_deref().map(&mut path)),
            ("classifier", disk.classifier.as_deref().map(&mut path)),
            ("nvme_tcp", disk.nvme_tcp.map(address)),
            ("uuid", disk.uuid.map(|uuid| (Thing::Uuid(uuid), "this".into()))),
            (
                "nbd",
                disk.nbd.as_ref().map(|nbd| match nbd {
                    Address::Unix(it) => path(it),
                    Address::Tcp(it) => address(*it),
                }),
            ),
        ],
    };
    let claim = |(key, taken): (_, Option<_>)| {
        let (thing, shown) = taken?;
        let span = table.get(key).map_or(&table.span, |entry| &entry.span).clone();
        Some(Claim { key, span, thing, shown })
    };
    things.into_iter().filter_map(claim).collect()
}

/// A claim, with the node that makes it.
type Holder<'a> = (&'a Declaration, &'a Claim);

pub(crate) fn check(config: &Config, declared: &[&Declaration]) -> Result<(), Error> {
    let own = Own::of(config);
    let mut things: HashMap<&Thing, Holder> = HashMap::with_capacity(2 * declared.len());
    let mut addresses = Addresses::default();
    for &node in declared {
        for claim in &node.claims {
            if let Some(role) = own.role_of(&claim.thing) {
                let fault = Fault::new(&claim.span, format!("{} is {role}", claim.shown));
                return Err(node.refuse(fault.help(help(claim, node))));
            }
            let first = match &claim.thing {
                Thing::Address(address) => addresses.take(*address, (node, claim)),
                thing => things.insert(thing, (node, claim)),
            };
            let is_shared = |first: &Claim| first.key == claim.key && SHARED.contains(&claim.key);
            if let Some((other, first)) = first.filter(|(_, first)| !is_shared(first)) {
                let role = format!("the `{}` of {} `{}`", first.key, other.kind.name(), other.name);
                let fault = Fault::new(&claim.span, format!("{} is already {role}", claim.shown))
                    .also(&other.file, &first.span, "used here too");
                return Err(node.refuse(fault.help(help(claim, other))));
            }
        }
    }
    Ok(())
}

/// What to do about a claim to something that `holder` has.
fn help(claim: &Claim, holder: &Declaration) -> String {
    match claim.thing {
        Thing::Path(_) => format!("give `{}` a path of its own", claim.key),
        Thing::Address(_) => "choose another port".into(),
        Thing::Drive(_) => {
            format!("keep one, and name its namespaces, as in \"{}/2\"", holder.name)
        }
        Thing::Uuid(_) => "a host would take them for one disk".into(),
        Thing::Target(_) => "keep one of the two nodes".into(),
    }
}

/// The paths that the stack itself needs.
struct Own {
    paths: Vec<(Identity, &'static str)>,
    /// The fragments' folder without links, and with a final `/`.
    fragments: Vec<u8>,
}

impl Own {
    fn of(config: &Config) -> Self {
        let mut resolver = Resolver::default();
        let folder = config.sources.folder();
        let mut paths = vec![
            (resolver.identity(&config.path), "the config itself"),
            (resolver.identity(&config.run_dir), "the run directory"),
            (resolver.identity(&config.control_socket()), "the control socket"),
            (resolver.identity(&folder), "the folder of the config's fragments"),
        ];
        let records = config.record_path().map(|it| [it.with_added_extension("new"), it]);
        paths.extend(
            records.iter().flatten().map(|it| (resolver.identity(it), "the stack's record")),
        );
        Self { paths, fragments: resolver.folder(&folder).join("").as_os_str().as_bytes().to_vec() }
    }

    fn role_of(&self, thing: &Thing) -> Option<&'static str> {
        let Thing::Path(identity) = thing else { return None };
        if let Identity::Path(path) = identity
            && let Some(name) = path.as_bytes().strip_prefix(&*self.fragments)
            && !name.contains(&b'/')
        {
            let name = String::from_utf8_lossy(name);
            if fragment_name(&name).is_some() {
                return Some("the name of a fragment of the config");
            }
            if name.starts_with('.') && [".draft", ".intent"].iter().any(|it| name.ends_with(it)) {
                return Some("a name that the `disk` commands use");
            }
        }
        self.paths.iter().find(|(own, _)| own == identity).map(|(_, role)| *role)
    }
}

/// The listening addresses that are taken, by port and then by host.
#[derive(Default)]
struct Addresses<'a>(BTreeMap<(u16, IpAddr), Holder<'a>>);

impl<'a> Addresses<'a> {
    /// Returns the holder of an address that overlaps this one, if there is one.
    fn take(&mut self, address: SocketAddr, holder: Holder<'a>) -> Option<Holder<'a>> {
        let (port, host) = (address.port(), address.ip().to_canonical());
        let wildcards = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()];
        // A port has at most two wildcards, so going through all of its hosts is rare.
        let candidates: Vec<_> = if host.is_unspecified() {
            self.0.range((port, wildcards[0])..).take_while(|(key, _)| key.0 == port).collect()
        } else {
            let hosts = wildcards.into_iter().chain([host]);
            hosts.filter_map(|it| self.0.get_key_value(&(port, it))).collect()
        };
        let first = candidates.iter().find(|(key, _)| net::overlap((key.1, port).into(), address));
        let first = first.map(|(_, first)| **first);
        self.0.insert((port, host), holder);
        first
    }
}
