//! Finds the namespaces and partitions that the config names, and leaves them in the keep.
//!
//! A successor serves what is in the keep, and reads no partition table. So nothing moves under
//! a running guest, whatever has been written to the table meanwhile.

use std::collections::BTreeMap;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use vblk_nvmed_core::partition::{self, Flaw, Partition};
use vblk_nvmed_core::{Drive, Error, Namespace, Volume};
use vblk_os::Slice;

use crate::hardware::{Controller, Queue};

/// Each namespace's partitions, as they were at the first start.
pub type Tables = BTreeMap<u32, Result<Vec<Partition>, Flaw>>;

/// The keep holds whether the drive has failed, the length of this as JSON, and then the JSON.
#[derive(Deserialize, Serialize)]
pub struct Kept {
    pub drive: Drive,
    pub power_cycles: u64,
    namespaces: BTreeMap<u32, Result<Namespace, String>>,
    /// What the first process was asked for, in case the tables did not fit.
    volumes: BTreeMap<String, Result<Volume, String>>,
    pub tables: Tables,
}

const LENGTH: usize = 8;
const BODY: usize = 16;

impl Kept {
    pub fn load(keep: &Slice) -> anyhow::Result<Option<Self>> {
        anyhow::ensure!(keep.load::<u32>(0) == 0, "the drive has failed, and may have lost writes");
        let len = match keep.load::<u64>(LENGTH) {
            0 => return Ok(None),
            len => usize::try_from(len)?,
        };
        let mut json = vec![0; len.min(keep.len() - BODY)];
        keep.read(BODY, &mut json);
        Ok(Some(serde_json::from_slice(&json)?))
    }

    pub fn store(&mut self, keep: &Slice) -> anyhow::Result<()> {
        // The tables' size is up to whoever wrote them.
        if serde_json::to_vec(self)?.len() > keep.len() - BODY {
            self.tables.clear();
        }
        let json = serde_json::to_vec(self)?;
        keep.get(BODY, json.len()).context("too much of it is in use")?.write(0, &json);
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        keep.store(LENGTH, &(json.len() as u64));
        Ok(())
    }

    pub fn find(
        controller: &Controller,
        queues: &mut [Queue],
        names: &[String],
    ) -> Result<Self, Error> {
        let (mut namespaces, mut tables) = (BTreeMap::new(), Tables::new());
        for id in controller.namespace_ids()? {
            let found = controller.namespace(id)?;
            match found {
                Ok(namespace) => drop(tables.insert(id, scan(controller, queues, namespace)?)),
                Err(why) => log::warn!("namespace {id} is left alone: {why}"),
            }
            namespaces.insert(id, found.map_err(|why| why.to_string()));
        }
        let (drive, power_cycles) = (controller.drive().clone(), controller.power_cycles());
        let mut kept = Self { drive, power_cycles, namespaces, volumes: BTreeMap::new(), tables };
        kept.volumes = names.iter().map(|name| (name.clone(), kept.volume(name))).collect();
        Ok(kept)
    }

    pub fn volume(&self, name: &str) -> Result<Volume, String> {
        let Self { namespaces, volumes, tables, .. } = self;
        if let Some(volume) = volumes.get(name) {
            return volume.clone();
        }
        let (id, number) = name.split_once('p').map_or((name, None), |(id, it)| (id, Some(it)));
        let id = id.parse().map_err(|_| format!("{name} names no namespace"))?;
        let namespace = namespaces
            .get(&id)
            .ok_or_else(|| format!("the drive has no namespace {id}{}", but(namespaces.keys())))?;
        let namespace =
            namespace.clone().map_err(|why| format!("namespace {id} cannot be served: {why}"))?;
        let Some(number) = number else { return Ok(Volume::whole(namespace)) };
        let table =
            tables.get(&id).ok_or("its partitions are too many to add one while it runs")?;
        let table = table.as_ref().map_err(|flaw| format!("namespace {id}: {flaw}"))?;
        match table.iter().find(|it| number.parse() == Ok(it.number)) {
            Some(partition) if partition.sound => Ok(Volume::part(namespace, partition)),
            Some(_) => Err(format!(
                "partition {number} of namespace {id} overlaps another, the table or the end"
            )),
            None => Err(format!(
                "namespace {id} has no partition {number}{}",
                but(table.iter().map(|it| &it.number))
            )),
        }
    }
}

/// `, only 1, 2`, or that there is none.
fn but<'a>(numbers: impl Iterator<Item = &'a u32>) -> String {
    match &numbers.take(9).map(u32::to_string).collect::<Vec<_>>()[..] {
        [] => ", nor any other".into(),
        [first @ .., _] if first.len() == 8 => format!("; it has {} and more", first.join(", ")),
        all => format!("; it has {}", all.join(", ")),
    }
}

fn scan(
    controller: &Controller,
    queues: &mut [Queue],
    namespace: Namespace,
) -> Result<Result<Vec<Partition>, Flaw>, Error> {
    let mut failure = None;
    let table = partition::scan(namespace.blocks, namespace.block_shift, |block, into| {
        failure.is_none()
            && controller.read_block(queues, namespace, block, into).unwrap_or_else(|error| {
                failure = Some(error);
                false
            })
    });
    failure.map_or(Ok(table), Err)
}
