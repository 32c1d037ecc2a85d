//! From a URL to an open image: Ceph's configuration, and what to say when a step fails.
//! All of it may block.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, bail};
use uuid::Uuid;

use super::ffi::{Client, Image, Library};
use crate::Rbd;

/// Settings that hold whatever ceph.conf, the monitors, the pool or the image say.
const FIXED: [(&CStr, &CStr); 9] = [
    // An acknowledged write must outlive this process.
    (c"rbd_cache", c"false"),
    (c"rbd_persistent_cache_mode", c"disabled"),
    // A lock is no fence without it.
    (c"rbd_blocklist_on_break_lock", c"true"),
    // The thread that submits also answers the router.
    (c"rbd_non_blocking_aio", c"true"),
    // A write that librados has given up on could still land.
    (c"rados_osd_op_timeout", c"0"),
    // The sandbox allows no such files, and our own errors say what these would.
    (c"admin_socket", c""),
    (c"log_file", c""),
    (c"log_to_stderr", c"false"),
    (c"err_to_stderr", c"false"),
];

#[derive(Clone)]
pub struct Source {
    pub library: &'static Library,
    pub target: Rbd,
}

fn c_path(path: &Path) -> anyhow::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

impl Source {
    /// A client that has not connected yet.
    fn client(&self) -> anyhow::Result<Client> {
        let conf = self.target.conf.display();
        File::open(&self.target.conf).with_context(|| format!("cannot read {conf}"))?;
        let client = Client::new(self.library, &CString::new(&*self.target.user)?)?;
        client
            .read_config(&c_path(&self.target.conf)?)
            .with_context(|| format!("cannot parse {conf}"))?;
        if let Some(keyring) = &self.target.keyring {
            client.set(c"keyring", &c_path(keyring)?)?;
        }
        for (name, value) in FIXED {
            let needs = || format!("librbd has no {name:?}: Ceph 16 or later is needed");
            client.set(name, value).with_context(needs)?;
        }
        Ok(client)
    }

    /// Where Ceph looks for the user's key, in order. It leaves no thread behind.
    pub fn keys(&self) -> anyhow::Result<Vec<PathBuf>> {
        keys(&self.client()?)
    }

    /// Gives the image, and an identity that no other has, in any cluster.
    pub fn open(&self, read_only: bool, bell: OwnedFd) -> anyhow::Result<(Image, Uuid)> {
        let Rbd { pool, namespace, image: name, user, .. } = &self.target;
        let mut client = self.client()?;
        let cluster = client.connect().map_err(|error| self.explain(&client, &error))?;
        let failed = |what: String| {
            move |error: std::io::Error| match error.kind() {
                ErrorKind::NotFound => anyhow!("there is no {what}"),
                ErrorKind::PermissionDenied => anyhow!("client.{user} may not use the {what}"),
                _ => anyhow!("cannot open the {what}: {error}"),
            }
        };
        let entered = client.enter(&CString::new(&**pool)?, &CString::new(&**namespace)?);
        entered.map_err(failed(format!("pool \"{pool}\"")))?;
        let place = format!("{pool}/{namespace}");
        let image = client.open(&CString::new(&**name)?, read_only, bell);
        let image = image
            .map_err(failed(format!("image \"{name}\" in {}", place.trim_end_matches('/'))))?;

        for (name, value) in image.settings()? {
            let differs = |(fixed, wanted): &(&CStr, &CStr)| {
                fixed.to_bytes() == name.as_bytes() && wanted.to_bytes() != value.as_bytes()
            };
            if FIXED.iter().any(differs) {
                bail!(
                    "the image or its pool sets {name} to {value}, which is not safe here: \
                     remove that with `rbd config`"
                );
            }
        }
        let id = image.id().context("the image has no id: is it of format 1?")?;
        Ok((image, Uuid::new_v5(&cluster.parse()?, format!("{place}/{id}").as_bytes())))
    }

    fn explain(&self, client: &Client, error: &std::io::Error) -> anyhow::Error {
        let (user, conf) = (&self.target.user, self.target.conf.display());
        let keys = keys(client).unwrap_or_default();
        let key = keys.iter().find(|file| file.exists());
        match (error.kind(), key.map(|key| (key.display(), File::open(key)))) {
            (ErrorKind::TimedOut, _) => anyhow!("no monitor that {conf} names has answered"),
            (_, Some((key, Err(error)))) => anyhow!("cannot read {key}: {error}"),
            (ErrorKind::PermissionDenied, Some((key, _))) => {
                anyhow!("the cluster refuses client.{user}: its key in {key} is wrong or missing")
            }
            (ErrorKind::NotFound, Some((key, _))) => {
                anyhow!("{key} has no key for client.{user}, or {conf} names no monitor")
            }
            (ErrorKind::NotFound | ErrorKind::PermissionDenied, None) => {
                anyhow!("client.{user} has no keyring: there is none of {keys:?}")
            }
            _ => anyhow!("cannot connect to the cluster of {conf}: {error}"),
        }
    }
}

fn keys(client: &Client) -> anyhow::Result<Vec<PathBuf>> {
    let list = format!("{},{}", client.get(c"keyfile")?, client.get(c"keyring")?);
    Ok(list.split([',', ';', ' ']).filter(|path| !path.is_empty()).map(PathBuf::from).collect())
}
