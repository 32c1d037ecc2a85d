//! The methods `snap.*`.

use std::time::SystemTime;

use serde_json::{Value, json};
use vblk_config::{Config, Header, Kind, Layer};

use super::seam::Change;
use super::{Error, Server, find, parse};
use crate::keys::place::headers_in;
use vblk_supervisor_core::ExclusiveCommand;

/// The pool, and the name within it.
fn split(full: &str) -> Result<(&str, &str), Error> {
    let parts = full.split_once('/');
    parts.ok_or_else(|| Error::misuse(format!("{full} is not POOL/VOLUME or POOL/VOLUME@NAME")))
}

fn split_snapshot(full: &str) -> Result<(&str, &str), Error> {
    let parts = full.split_once('/').filter(|(_, name)| name.contains('@'));
    parts.ok_or_else(|| Error::misuse(format!("{full} is not POOL/VOLUME@NAME")))
}

/// The `POOL/VOLUME` of a snapshot's full name, or of a volume's.
fn volume_of(full: &str) -> String {
    full.split('@').next().unwrap_or_default().to_owned()
}

/// The layers from `volume` up to a disk on it, as the pool's `diff` takes them.
fn layers_under(config: &Config, disk: &str, volume: &str) -> Result<Vec<Value>, Error> {
    let (mut node, mut layers) = (&config.nodes[find(config, disk, "disk")?], Vec::new());
    loop {
        match &node.kind {
            Kind::Disk(it) if it.classifier.is_none() => {
                layers.push(json!({"disk": {"block_size": it.block_size.unwrap_or(512)}}));
            }
            Kind::Layer(Layer { window: Some(it), is_a_part: true, .. }) => {
                layers.push(json!({"slice": {"offset": it.offset, "size": it.size}}))
            }
            Kind::Layer(it) if it.keeps_copies => {}
            // The pool cannot read a header that lies inside another crypt node.
            Kind::Layer(it) if it.key.is_some() && !layers.contains(&json!("luks")) => {
                let sector_size = it.settings["sector_size"].as_u64().unwrap_or(512);
                layers.push(match it.header {
                    Header::None => json!({"plain": {"sector_size": sector_size}}),
                    _ => json!("luks"),
                })
            }
            other => {
                return Err(Error::misuse(format!(
                    "disk {disk} must be on {volume}, with only slices, caches and a crypt node \
                     between; {} \"{}\" has offsets of its own",
                    other.name(),
                    node.name
                )));
            }
        }
        let below = config.edge_name(node.on[0]);
        node = &config.nodes[node.on[0].node];
        if below == volume {
            layers.reverse();
            return Ok(layers);
        }
        if node.kind.is_pool() {
            return Err(Error::misuse(format!("disk {disk} is on {below}, not on {volume}")));
        }
    }
}
use crate::executor::check_no_vm_returns;
use crate::run::above;

impl Server {
    pub(super) fn snap(&self, method: &str, params: &Value) -> Result<Value, Error> {
        match method {
            "create" => self.create_snapshots(parse(params, "snapshots")?),
            "delete" => self.delete(params),
            "clone" => self.clone_snapshot(params),
            "rollback" => self.roll_back(&parse::<String>(params, "snapshot")?),
            "diff" => self.diff(params),
            "check" => {
                self.command("snap", &parse::<String>(params, "pool")?, "check", Value::Null)
            }
            "list" => {
                let config = self.config();
                let all = config.nodes.iter().filter(|it| it.kind.is_pool());
                let pools = match parse(params, "pool")? {
                    Some(pool) => vec![pool],
                    None => all.map(|it| it.name.clone()).collect(),
                };
                pools.iter().map(|pool| self.list_pool(pool, "list")).collect()
            }
            _ => Err(Error::no_method("snap", method)),
        }
    }

    /// `method` is `list` or `volumes`. Neither shows what an interrupted command has left.
    pub(super) fn list_pool(&self, pool: &str, method: &str) -> Result<Value, Error> {
        self.settle_intents(Some(pool));
        self.command("snap", pool, method, Value::Null)
    }

    fn roll_back(&self, full: &str) -> Result<Value, Error> {
        let (pool, snapshot) = split_snapshot(full)?;
        let _volume = self.lock_volumes(&[volume_of(full)])?;
        let config = self.config();
        find(&config, pool, "snap")?;
        let volume = snapshot.split_once('@').unwrap_or_default().0;
        // A stack that serves knows its clients. One that is only open for this command does not.
        if !self.executor.query(|executor| Ok(executor.serves())).map_err(Error::failed)? {
            let is_on_it = |node: &usize| {
                config.nodes[*node].on.iter().any(|it| config.edge_name(*it) == volume_of(full))
            };
            let users = (0..config.nodes.len()).filter(is_on_it);
            check_no_vm_returns(&config, users.flat_map(|user| above(&config, user)))
                .map_err(Error::failed)?;
        }
        let command = ExclusiveCommand {
            name: pool.into(),
            export: volume.into(),
            method: "rollback".into(),
            params: json!({"snapshot": snapshot, "headers": headers_in(&config, pool, volume)}),
        };
        let change = Change { command: Some(command), ..Change::between(&config, &config) };
        self.submit(change).map(|_| Value::Null)
    }

    fn create_snapshots(&self, names: Vec<String>) -> Result<Value, Error> {
        let (mut only, mut snapshots) = (None, Vec::new());
        for full in &names {
            let (pool, snapshot) = split_snapshot(full)?;
            let name = snapshot.split_once('@').unwrap_or_default().1;
            vblk_config::check_name(name).map_err(|why| Error::misuse(format!("{full}: {why}")))?;
            find(&self.config(), pool, "snap")?;
            if *only.get_or_insert(pool) != pool {
                return Err(Error::misuse("snapshots that are taken together must be in one pool"));
            }
            snapshots.push(snapshot);
        }
        let pool = only.ok_or_else(|| Error::misuse("no snapshot is named"))?;
        let volumes: Vec<_> = names.iter().map(|full| volume_of(full)).collect();
        let _volumes = self.lock_volumes(&volumes)?;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.command("snap", pool, "create", json!({"snapshots": snapshots, "time": time}))
    }

    fn clone_snapshot(&self, params: &Value) -> Result<Value, Error> {
        let (from, to): (String, String) = (parse(params, "snapshot")?, parse(params, "volume")?);
        let (pool, snapshot) = split_snapshot(&from)?;
        let volume = to.strip_prefix(pool).and_then(|rest| rest.strip_prefix('/'));
        let volume = volume.ok_or_else(|| {
            Error::misuse(format!("{to} is not {pool}/NEW: a clone is in the pool of its snapshot"))
        })?;
        vblk_config::check_name(volume).map_err(|why| Error::misuse(format!("{to}: {why}")))?;
        let _volume = self.lock_volumes(std::slice::from_ref(&to))?;
        self.clone_in_pool(pool, snapshot, volume)
    }

    /// `snapshot` is `VOLUME@NAME`. The caller has locked the new volume.
    pub(super) fn clone_in_pool(
        &self,
        pool: &str,
        snapshot: &str,
        volume: &str,
    ) -> Result<Value, Error> {
        let origin = snapshot.split_once('@').unwrap_or_default().0;
        let headers = headers_in(&self.config(), pool, origin);
        let params = json!({"snapshot": snapshot, "volume": volume, "headers": headers});
        self.command("snap", pool, "clone", params)
    }

    fn diff(&self, params: &Value) -> Result<Value, Error> {
        let (from, to): (String, String) = (parse(params, "from")?, parse(params, "to")?);
        let ((pool, one), (other_pool, other)) = (split(&from)?, split(&to)?);
        if pool != other_pool {
            return Err(Error::misuse(format!("{from} and {to} are not in one pool")));
        }
        let offset = parse::<Option<u64>>(params, "offset")?.unwrap_or(0);
        let layers = match parse::<Option<String>>(params, "disk")? {
            Some(disk) => layers_under(&self.config(), &disk, &to)?,
            None => Vec::new(),
        };
        let params = json!({"names": [one, other], "offset": offset, "layers": layers});
        self.command("snap", pool, "diff", params)
    }

    fn delete(&self, params: &Value) -> Result<Value, Error> {
        let is_volume = params.get("volume").is_some();
        let full: String = parse(params, if is_volume { "volume" } else { "snapshot" })?;
        let parts = full.split_once('/').filter(|(_, name)| name.contains('@') != is_volume);
        let (pool, name) = parts.ok_or_else(|| {
            let form = if is_volume {
                "POOL/VOLUME"
            } else {
                "POOL/VOLUME@NAME; a whole volume needs --volume"
            };
            Error::misuse(format!("{full} is not {form}"))
        })?;
        let _volume = self.lock_volumes(&[volume_of(&full)])?;
        if let Some(config) = self.configs.on_disk().ok().filter(|it| it.names_volume(&full)) {
            let path = config.path.display();
            return Err(Error::failed(format!("{path} names {full}, so it cannot be deleted")));
        }
        if self.configs.has_or_will_have(|it| it.names_volume(&full)) {
            return Err(Error::failed(format!(
                "the running stack's config names {full}; take it out, and run `vblk reload`"
            )));
        }
        self.command("snap", pool, "delete", name.into())
    }
}
