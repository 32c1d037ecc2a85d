//! The `url` of a remote disk. Characters that a URL would escape may also stand as they are.

use std::collections::BTreeMap;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use crate::error::{Fault, quote};
use crate::graph::{Place, Target};
use crate::paths::{Home, too_long_for_a_socket};
use crate::table::Entry;

pub(crate) const EXAMPLE: &str = "\"nbd://HOST/EXPORT\"";
const FORMS: &str = "write \"nvme+tcp://HOST:PORT/NQN/NSID\", \"nbd://HOST:PORT/EXPORT\", \"nbd+unix:///EXPORT?socket=PATH\", \"rbd://POOL/IMAGE\" or, on Redox, \"/scheme/disk.NAME/0\"";
const MAX_NQN: usize = 223;
const MAX_EXPORT: usize = 4096;

pub(crate) fn target(entry: &Entry, home: &Home) -> Result<Target, Fault> {
    let url = entry.string()?.trim();
    if url.starts_with("/scheme/disk.vblk/") {
        return Err(entry
            .fault("that is a disk of this stack")
            .help("put what is below it in `on`"));
    }
    parse(url, home).map_err(|why| entry.fault(format!("{} {why}", quote(url))).help(FORMS))
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|it| !it.contains('\0'));
    decoded.map(Into::into).ok_or_else(|| "has an escape that is not text".into())
}

fn tcp(authority: &str, usual_port: u16) -> Result<Place, String> {
    let (host, port) = match authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
        Some((host, port)) => (
            host,
            port.parse().ok().filter(|port| *port > 0).ok_or("needs a port from 1 to 65535")?,
        ),
        None => (authority, usual_port),
    };
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(host) => Ok(Place::Tcp(decode(host)?, port)),
        None if host.is_empty() => Err("has no host".into()),
        None if host.contains(':') => Err("needs brackets around its IPv6 address".into()),
        None if host.contains('@') => Err("has a user name, which vblk does not use".into()),
        None => Ok(Place::Tcp(host.to_lowercase(), port)),
    }
}

fn nqn(name: String) -> Result<String, String> {
    match name.len() {
        1..=MAX_NQN => Ok(name),
        _ => Err(format!("needs an NQN of 1 to {MAX_NQN} bytes")),
    }
}

fn parse(url: &str, home: &Home) -> Result<Target, String> {
    let Some((scheme, rest)) = url.split_once("://") else {
        return match url.strip_prefix("/scheme/disk.").and_then(|rest| rest.split_once('/')) {
            Some((_, disk)) if !disk.is_empty() => Ok(Target::Scheme(url.into())),
            _ => Err("is neither a URL nor a disk in a disk scheme".into()),
        };
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let mut options = BTreeMap::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        options.insert(key, decode(value)?);
    }
    let in_home = |path: String| -> PathBuf { home.config.with_file_name("").join(path) };
    let export = || {
        decode(path)
            .ok()
            .filter(|it| it.len() <= MAX_EXPORT)
            .ok_or("has no valid name of an export")
    };
    let target = match &*scheme.to_lowercase() {
        "nbd" => Target::Nbd { place: tcp(authority, 10809)?, export: export()? },
        "nbd+unix" => {
            let socket = options
                .remove("socket")
                .filter(|it| !it.is_empty())
                .map(in_home)
                .ok_or("needs `?socket=PATH`")?;
            too_long_for_a_socket(&socket)
                .map_or(Ok(()), |why| Err(format!("cannot be used: {why}")))?;
            Target::Nbd { place: Place::Unix(socket), export: export()? }
        }
        "nbds" | "nbds+unix" | "nbds+vsock" => {
            return Err("needs TLS, which vblk does not speak".into());
        }
        "nvme+tcp" => {
            let parts = path.rsplit_once('/').and_then(|(name, id)| Some((name, id.parse().ok()?)));
            let Some((subsystem, namespace @ 1..=0xffff_fffe)) = parts else {
                return Err("must end in /NQN/NSID, where namespaces count from 1".into());
            };
            let digests = match options.remove("digests").as_deref() {
                None | Some("on") => true,
                Some("off") => false,
                Some(_) => return Err("needs `digests=on` or `digests=off`".into()),
            };
            let (subsystem, host) =
                (nqn(decode(subsystem)?)?, options.remove("hostnqn").map(nqn).transpose()?);
            Target::NvmeTcp { place: tcp(authority, 4420)?, subsystem, namespace, host, digests }
        }
        "rbd" => {
            let (namespace, image) = path.split_once('/').unwrap_or(("", path));
            if authority.is_empty() || image.is_empty() || image.contains(['/', '@']) {
                return Err("must be rbd://POOL/IMAGE or rbd://POOL/NAMESPACE/IMAGE".into());
            }
            Target::Rbd {
                pool: decode(authority)?,
                namespace: decode(namespace)?,
                image: decode(image)?,
                id: options.remove("id"),
                conf: options.remove("conf").map(in_home),
                keyring: options.remove("keyring").map(in_home),
            }
        }
        _ => return Err("is of a kind that vblk does not know".into()),
    };
    options
        .keys()
        .next()
        .map_or(Ok(target), |key| Err(format!("has the unknown option {}", quote(key))))
}
