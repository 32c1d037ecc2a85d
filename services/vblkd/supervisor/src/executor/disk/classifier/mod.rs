//! Chooses a disk's classifier, and owns its maps. All of this reads and writes files, so it runs in
//! the disk's lane.

pub mod object;
mod record;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, anyhow, bail, ensure};
use serde_json::{Value, json};
use vblk_config::Config;
use vblk_os::{Words, shm};
use vblk_router::Classifier;
pub use vblk_supervisor_core::ClassifierObject as Object;
use vblk_supervisor_core::Spec;

use self::record::{Command, Record};
use crate::executor::child::Shared;

/// The most words that one call reads.
const MAX_WORDS: usize = 1 << 16;

pub enum Request {
    Load(Object),
    Unload,
    Show,
    Get { map: String, index: usize, count: Option<usize> },
    Set { map: String, index: usize, values: Vec<u64> },
}

/// What each router is given of a classifier.
pub struct Installed {
    pub file: String,
    /// The length of its object.
    pub len: usize,
    /// The object, and then the maps.
    pub handles: Vec<Shared>,
}

pub enum Reply {
    Done(Value),
    /// The answer has to wait until the router has this classifier, or none.
    Install(Option<Installed>),
}

#[derive(Default)]
pub struct Choice {
    /// Both are `None` until the disk first starts. A drive's server has no such file.
    path: Option<PathBuf>,
    record: Option<Record>,
    loaded: Option<Loaded>,
}

struct Loaded {
    object: Object,
    code: Shared,
    maps: Vec<Map>,
}

struct Map {
    name: String,
    memory: Shared,
    /// In words.
    len: usize,
}

/// Shared memory for `len` bytes, in whole pages, as Redox maps nothing less.
fn pages(name: &str, len: usize) -> io::Result<OwnedFd> {
    shm::create(name, len.max(1).next_multiple_of(4096))
}

impl Map {
    fn new(name: &str, words: usize, memory: Option<Shared>) -> io::Result<Self> {
        let new = || pages("vblk-map", words * size_of::<u64>()).map(Arc::new);
        Ok(Self { name: name.into(), memory: memory.map_or_else(new, Ok)?, len: words })
    }

    /// A mapping belongs to one thread, and a lane has many.
    fn words(&self) -> io::Result<Words> {
        Ok(shm::map(&self.memory)?.slice(0, self.len * size_of::<u64>()).into_words())
    }
}

impl Loaded {
    /// A map that `old` has by the same name and length lives on.
    fn new(object: Object, old: Option<&Self>, record: &Record) -> anyhow::Result<Self> {
        let classifier = Classifier::load(&object.bytes).map_err(anyhow::Error::msg)?;
        let code = pages("vblk-classifier", object.bytes.len())?;
        shm::map(&code)?.write(0, &object.bytes);
        let mut maps = Vec::new();
        for new in classifier.maps() {
            let mut olds = old.iter().flat_map(|it| &it.maps);
            let old = olds.find(|it| it.name == new.name && it.len == new.words);
            let map = Map::new(&new.name, new.words, old.map(|it| it.memory.clone()))?;
            if old.is_none() {
                let set = record.maps.get(&new.name).filter(|(words, _)| *words == new.words);
                let set = set.into_iter().flat_map(|(_, set)| set).map(|(at, value)| (*at, value));
                let words = map.words()?;
                for (index, value) in new.initial.iter().enumerate().chain(set) {
                    words.as_ref().get(index).inspect(|word| word.store(*value, Relaxed));
                }
            }
            maps.push(map);
        }
        Ok(Self { object, code: code.into(), maps })
    }

    /// The map with this name, if it has `count` words from `index` on.
    fn map(&self, name: &str, index: usize, count: usize) -> anyhow::Result<&Map> {
        let map = self.maps.iter().find(|it| it.name == name).ok_or_else(|| {
            let names: Vec<_> = self.maps.iter().map(|it| &it.name).collect();
            anyhow!("its classifier has no map {name:?}, only {names:?}")
        })?;
        ensure!(index.saturating_add(count) <= map.len, "the map {name} has {} words", map.len);
        Ok(map)
    }
}

impl Choice {
    /// The config's classifier runs, unless a command has said otherwise since it or `on` last
    /// changed. Returns whether another one runs now, and adds to `lines` what the user must know.
    pub fn choose(
        &mut self,
        config: Option<&Config>,
        spec: &Spec,
        on: &[String],
        lines: &mut Vec<String>,
    ) -> anyhow::Result<bool> {
        let configured = spec.classifier.clone().transpose().map_err(anyhow::Error::msg)?;
        let fingerprint = record::fingerprint(on, configured.as_ref());
        self.path = config.map(|config| record::path(config, &spec.name));
        let mut record = self.path.as_deref().map(Record::read).transpose()?.unwrap_or_default();
        let is_overruled = record.command.take_if(|_| record.config != fingerprint).is_some();
        record.config = fingerprint;
        let object = match record.command.clone() {
            Some(Command::Load(object)) => Some(object),
            Some(Command::Unload) => None,
            None => configured,
        };
        if self.record.is_some() && self.loaded.as_ref().map(|it| &it.object) == object.as_ref() {
            self.record = Some(record);
            return Ok(false);
        }
        self.loaded =
            object.map(|it| Loaded::new(it, self.loaded.as_ref(), &record)).transpose()?;
        let title = spec.title();
        if record.command.is_some() {
            let file = self.loaded.as_ref().map(|it| &it.object.file);
            let what = file.map_or("no classifier".into(), |file| format!("the classifier {file}"));
            lines.push(format!("{title} has {what}, as `vblk classifier` left it"));
        }
        if is_overruled {
            lines.push(format!(
                "{title} goes by the config again, which has changed since `vblk classifier` was used"
            ));
        }
        self.record = Some(only_for(self.loaded.as_ref(), record));
        Ok(true)
    }

    /// Makes final what the config has overruled.
    pub fn commit(&self) -> anyhow::Result<()> {
        match (&self.record, &self.path) {
            (Some(record), Some(path))
                if Record::read(path)
                    .is_ok_and(|old| old != *record && old != Record::default()) =>
            {
                record.write(path)
            }
            _ => Ok(()),
        }
    }

    pub fn installed(&self) -> Option<Installed> {
        let Loaded { object, code, maps } = self.loaded.as_ref()?;
        let handles = [code].into_iter().chain(maps.iter().map(|map| &map.memory)).cloned();
        Some(Installed {
            file: object.file.clone(),
            len: object.bytes.len(),
            handles: handles.collect(),
        })
    }

    /// Only a disk that `is_served` can be given another classifier.
    pub fn obey(
        &mut self,
        request: Request,
        spec: &Spec,
        is_served: bool,
    ) -> anyhow::Result<Reply> {
        let (mut record, path) =
            self.record.clone().zip(self.path.clone()).context("it has not started")?;
        let loaded = self.loaded.as_ref().context("it has no classifier");
        let object = match request {
            Request::Show => {
                let loaded = loaded?;
                let maps = loaded.maps.iter().map(|it| json!({"name": it.name, "words": it.len}));
                return Ok(Reply::Done(
                    json!({"file": loaded.object.file, "maps": maps.collect::<Vec<_>>()}),
                ));
            }
            Request::Get { map, index, count } => {
                let all = loaded?.map(&map, index, count.unwrap_or(1))?.words()?;
                let words = &all.as_ref()[index..];
                let words = &words[..count.unwrap_or(words.len())];
                ensure!(
                    words.len() <= MAX_WORDS,
                    "at most {MAX_WORDS} words are read at once; give a count"
                );
                return Ok(Reply::Done(words.iter().map(|word| word.load(Relaxed)).collect()));
            }
            Request::Set { map, index, values } => {
                let map = loaded?.map(&map, index, values.len())?;
                let (_, set) =
                    record.maps.entry(map.name.clone()).or_insert((map.len, Default::default()));
                set.extend((index..).zip(values.iter().copied()));
                let words = map.words()?;
                record.write(&path)?;
                words.as_ref()[index..]
                    .iter()
                    .zip(values)
                    .for_each(|(word, value)| word.store(value, Relaxed));
                self.record = Some(record);
                return Ok(Reply::Done(Value::Null));
            }
            _ if !is_served => {
                bail!("it is not being served")
            }
            Request::Unload if spec.on.len() > 1 => {
                bail!("it sits on several nodes, and only a classifier knows which to use")
            }
            Request::Unload => loaded.map(|_| None)?,
            Request::Load(object) => Some(object),
        };
        let old = self.loaded.as_ref();
        let loaded = object.clone().map(|it| Loaded::new(it, old, &record)).transpose()?;
        let is_configured = spec.classifier.is_some();
        record.command = object.map(Command::Load).or(is_configured.then_some(Command::Unload));
        let record = only_for(loaded.as_ref(), record);
        record.write(&path)?;
        self.record = Some(record);
        self.loaded = loaded;
        Ok(Reply::Install(self.installed()))
    }
}

/// Forgets what was set in maps that are gone.
fn only_for(loaded: Option<&Loaded>, mut record: Record) -> Record {
    let maps = || loaded.iter().flat_map(|it| &it.maps);
    record.maps.retain(|name, (words, _)| maps().any(|it| it.name == *name && it.len == *words));
    record
}
