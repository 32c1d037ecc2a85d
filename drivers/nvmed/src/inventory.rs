//! What `vblk nvme identify` shows. Fields may be added; none is ever removed or changed.

use serde::{Deserialize, Serialize};
use vblk_nvmed_core::Error;

use crate::hardware::Controller;
use crate::volumes::Tables;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Identity {
    pub model: String,
    pub serial: String,
    pub firmware: String,
    pub version: String,
    pub max_transfer: Option<u64>,
    /// The I/O queues in use.
    pub queues: usize,
    pub features: Vec<String>,
    pub namespaces: Vec<NamespaceInfo>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct NamespaceInfo {
    pub id: u32,
    pub size: Option<u64>,
    pub block_size: Option<u32>,
    /// Why it, or its partitions, cannot be served.
    pub problem: Option<String>,
    pub partitions: Vec<PartitionInfo>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PartitionInfo {
    pub number: u32,
    pub offset: u64,
    pub size: u64,
    pub problem: Option<String>,
}

pub fn identify(
    controller: &Controller,
    queues: usize,
    tables: &Tables,
) -> Result<Identity, Error> {
    let mut namespaces = Vec::new();
    for id in controller.namespace_ids()? {
        let mut info = NamespaceInfo { id, ..NamespaceInfo::default() };
        match controller.namespace(id)? {
            Err(why) => info.problem = Some(why.to_string()),
            Ok(namespace) => {
                let bytes = |blocks: u64| blocks.saturating_mul(1 << namespace.block_shift);
                info.size = Some(bytes(namespace.blocks));
                info.block_size = Some(1 << namespace.block_shift);
                let table = tables.get(&id);
                info.problem = table.and_then(|it| it.as_ref().err()).map(ToString::to_string);
                let partitions = table.into_iter().flatten().flatten();
                info.partitions.extend(partitions.map(|it| PartitionInfo {
                    number: it.number,
                    offset: bytes(it.start),
                    size: bytes(it.blocks),
                    problem:
                        (!it.sound).then(|| "it overlaps another, the table or the end".into()),
                }));
            }
        }
        namespaces.push(info);
    }
    let drive = controller.drive();
    let features = [
        ("volatile_cache", drive.volatile_cache),
        ("write_zeroes", drive.write_zeroes),
        ("deallocate", drive.deallocate),
        ("sgl", drive.sgl),
        ("shadow_doorbells", drive.shadow_doorbells),
    ];
    Ok(Identity {
        model: drive.model.clone(),
        serial: drive.serial.clone(),
        firmware: drive.firmware.clone(),
        version: format!("{}.{}", drive.version.0, drive.version.1),
        max_transfer: drive.max_transfer,
        queues,
        features: features.iter().filter(|(_, has)| *has).map(|(name, _)| (*name).into()).collect(),
        namespaces,
    })
}
