//! Chooses a disk's classifier, owns its maps, and hands both to each router.

mod object;
mod record;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, anyhow, bail, ensure};
use serde_json::{Value, json};
use vblk_config::Kind;
use vblk_function::Health;
use vblk_os::{Words, shm};
use vblk_router::Classifier;

use super::{Answer, Phase, Supervisor};
pub use object::{Object, Objects};
use record::{Command, Record};
use vblk_protocol::{Order, Program};

/// The most words that one call reads.
const MAX_WORDS: usize = 1 << 16;

pub enum Request {
    Load(Object),
    Unload,
    Show,
    Get { map: String, index: usize, count: Option<usize> },
    Set { map: String, index: usize, values: Vec<u64> },
}

#[derive(Default)]
pub struct State {
    /// `None` until the disk first starts.
    record: Option<Record>,
    loaded: Option<Loaded>,
    /// Changes with `loaded`.
    serial: u64,
    /// Who waits for the router to have it.
    waiting: Vec<Answer>,
}

impl State {
    pub fn file(&self) -> Option<String> {
        self.loaded.as_ref().map(|it| it.object.file.clone())
    }
}

struct Loaded {
    object: Object,
    code: OwnedFd,
    maps: Vec<Map>,
    is_stopped: bool,
}

struct Map {
    name: String,
    memory: OwnedFd,
    words: Words,
}

/// Shared memory for `len` bytes, in whole pages, as Redox maps nothing less.
fn pages(name: &str, len: usize) -> io::Result<OwnedFd> {
    shm::create(name, len.max(1).next_multiple_of(4096))
}

impl Map {
    fn new(name: &str, words: usize, memory: Option<OwnedFd>) -> io::Result<Self> {
        let len = words * size_of::<u64>();
        let memory = memory.map_or_else(|| pages("vblk-map", len), Ok)?;
        Ok(Self { name: name.into(), words: shm::map(&memory)?.slice(0, len).into_words(), memory })
    }

    fn len(&self) -> usize {
        self.words.as_ref().len()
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
            let old = olds.find(|it| it.name == new.name && it.len() == new.words);
            let map =
                Map::new(&new.name, new.words, old.map(|it| it.memory.try_clone()).transpose()?)?;
            if old.is_none() {
                let set = record.maps.get(&new.name).filter(|(words, _)| *words == new.words);
                let set = set.into_iter().flat_map(|(_, set)| set).map(|(at, value)| (*at, value));
                for (index, value) in new.initial.iter().enumerate().chain(set) {
                    map.words.as_ref().get(index).inspect(|word| word.store(*value, Relaxed));
                }
            }
            maps.push(map);
        }
        Ok(Self { object, code, maps, is_stopped: false })
    }

    /// The map with this name, if it has `count` words from `index` on.
    fn map(&self, name: &str, index: usize, count: usize) -> anyhow::Result<&Map> {
        let map = self.maps.iter().find(|it| it.name == name).ok_or_else(|| {
            let names: Vec<_> = self.maps.iter().map(|it| &it.name).collect();
            anyhow!("its classifier has no map {name:?}, only {names:?}")
        })?;
        ensure!(index.saturating_add(count) <= map.len(), "the map {name} has {} words", map.len());
        Ok(map)
    }
}

impl Supervisor {
    fn record_path(&self, disk: usize) -> PathBuf {
        record::path(&self.config, &self.config.nodes[disk].name)
    }

    /// The config's classifier runs, unless a command has said otherwise since it or
    /// `on` last changed. Returns whether the router has to be told.
    pub(super) fn choose_classifier(&mut self, disk: usize) -> anyhow::Result<bool> {
        let node = &self.config.nodes[disk];
        let Kind::Disk(config) = &node.kind else { return Ok(false) };
        let configured =
            config.classifier.as_deref().map(|path| self.objects.get(path)).transpose()?;
        let on: Vec<_> = node.on.iter().map(|edge| self.config.edge_name(*edge)).collect();
        let config = record::fingerprint(&on, configured.as_ref());
        // A drive's server has no run directory.
        let stored =
            matches!(self.job, super::Job::Serve).then(|| Record::read(&self.record_path(disk)));
        let mut record = stored.transpose()?.unwrap_or_default();
        let is_overruled = record.command.take_if(|_| record.config != config).is_some();
        record.config = config;
        let object = match record.command.clone() {
            Some(Command::Load(object)) => Some(object),
            Some(Command::Unload) => None,
            None => configured,
        };
        let state = &mut self.nodes[disk].classifier;
        if state.record.is_some() && state.loaded.as_ref().map(|it| &it.object) == object.as_ref() {
            state.record = Some(record);
            return Ok(false);
        }
        let loaded =
            object.map(|it| Loaded::new(it, state.loaded.as_ref(), &record)).transpose()?;
        if record.command.is_some() {
            let what = loaded
                .as_ref()
                .map_or("no classifier".into(), |it| format!("the classifier {}", it.object.file));
            self.say(format!("{} has {what}, as `vblk classifier` left it", self.title(disk)));
        }
        if is_overruled {
            self.say(format!(
                "{} goes by the config again, which has changed since `vblk classifier` was used",
                self.title(disk)
            ));
        }
        self.install(disk, loaded, record);
        Ok(true)
    }

    /// Makes final what the config has overruled.
    pub(super) fn save_classifier(&mut self, disk: usize) {
        if let (Some(record), super::Job::Serve) = (&self.nodes[disk].classifier.record, &self.job)
            && let path = self.record_path(disk)
            && Record::read(&path).is_ok_and(|old| old != *record && old != Record::default())
            && let Err(error) = record.write(&path)
        {
            log::warn!("{}: {error:#}", self.title(disk));
        }
    }

    fn install(&mut self, disk: usize, loaded: Option<Loaded>, record: Record) {
        self.serials += 1;
        let state = &mut self.nodes[disk].classifier;
        (state.record, state.serial) = (Some(only_for(loaded.as_ref(), record)), self.serials);
        state.loaded = loaded;
        self.set_health(disk, Default::default());
    }

    /// The disk has been set in the router, and may have no client yet.
    pub(super) fn send_classifier(&mut self, disk: usize) {
        let state = std::mem::take(&mut self.nodes[disk].classifier);
        let program = state
            .loaded
            .as_ref()
            .map(|it| Program { len: it.object.bytes.len(), is_stopped: it.is_stopped });
        let handles = state
            .loaded
            .iter()
            .flat_map(|it| [&it.code].into_iter().chain(it.maps.iter().map(|it| &it.memory)));
        let handles: Vec<_> = handles.map(AsFd::as_fd).collect();
        self.tell_router(
            disk,
            &Order::Classify { node: disk, serial: state.serial, program },
            &handles,
        );
        self.nodes[disk].classifier = state;
    }

    pub(super) fn classifier_taken(
        &mut self,
        disk: usize,
        serial: u64,
        result: Result<(), String>,
    ) {
        if self.nodes[disk].classifier.serial == serial {
            self.answer_for_classifier(disk, &result);
            result.unwrap_or_else(|reason| self.classifier_stopped(disk, &reason));
        }
    }

    pub(super) fn answer_for_classifier(&mut self, disk: usize, result: &Result<(), String>) {
        for answer in self.nodes[disk].classifier.waiting.drain(..) {
            let _ = answer.send(result.clone().map(|()| Value::Null));
        }
    }

    fn classifier_stopped(&mut self, disk: usize, reason: &str) {
        let Some(loaded) = &mut self.nodes[disk].classifier.loaded else { return };
        loaded.is_stopped = true;
        let detail = format!(
            "its classifier was stopped at {}; requests fail until `vblk classifier load`",
            super::child::printable(reason)
        );
        self.set_health(disk, (Health::Failed, detail));
    }

    pub(super) fn classifier_command(&mut self, disk: usize, request: Request, answer: Answer) {
        match self.obey_for_classifier(disk, request) {
            Ok(Some(result)) => drop(answer.send(Ok(result))),
            Ok(None) => {
                self.nodes[disk].classifier.waiting.push(answer);
                self.send_classifier(disk);
            }
            Err(error) => drop(answer.send(Err(format!("{}: {error:#}", self.title(disk))))),
        }
    }

    /// Gives `None` if the answer has to wait for the router.
    fn obey_for_classifier(
        &mut self,
        disk: usize,
        request: Request,
    ) -> anyhow::Result<Option<Value>> {
        let (path, node) = (self.record_path(disk), &mut self.nodes[disk]);
        let mut record = node.classifier.record.clone().context("it has not started")?;
        let loaded = node.classifier.loaded.as_ref().context("it has no classifier");
        let object = match request {
            Request::Show => {
                let loaded = loaded?;
                let maps = loaded.maps.iter().map(|it| json!({"name": it.name, "words": it.len()}));
                return Ok(Some(
                    json!({"file": loaded.object.file, "maps": maps.collect::<Vec<_>>()}),
                ));
            }
            Request::Get { map, index, count } => {
                let words = &loaded?.map(&map, index, count.unwrap_or(1))?.words.as_ref()[index..];
                let words = &words[..count.unwrap_or(words.len())];
                ensure!(
                    words.len() <= MAX_WORDS,
                    "at most {MAX_WORDS} words are read at once; give a count"
                );
                return Ok(Some(words.iter().map(|word| word.load(Relaxed)).collect()));
            }
            Request::Set { map, index, values } => {
                let map = loaded?.map(&map, index, values.len())?;
                let (_, set) =
                    record.maps.entry(map.name.clone()).or_insert((map.len(), Default::default()));
                set.extend((index..).zip(values.iter().copied()));
                record.write(&path)?;
                map.words.as_ref()[index..]
                    .iter()
                    .zip(values)
                    .for_each(|(word, value)| word.store(value, Relaxed));
                node.classifier.record = Some(record);
                return Ok(Some(Value::Null));
            }
            _ if !matches!(node.phase, Phase::Waiting | Phase::Starting | Phase::Up) => {
                bail!("it is not being served")
            }
            Request::Unload if self.config.nodes[disk].on.len() > 1 => {
                bail!("it sits on several nodes, and only a classifier knows which to use")
            }
            Request::Unload => loaded.map(|_| None)?,
            Request::Load(object) => Some(object),
        };
        let old = node.classifier.loaded.as_ref();
        let loaded = object.clone().map(|it| Loaded::new(it, old, &record)).transpose()?;
        let is_configured =
            matches!(&self.config.nodes[disk].kind, Kind::Disk(it) if it.classifier.is_some());
        record.command = object.map(Command::Load).or(is_configured.then_some(Command::Unload));
        let record = only_for(loaded.as_ref(), record);
        record.write(&path)?;
        self.install(disk, loaded, record);
        Ok(None)
    }
}

/// Forgets what was set in maps that are gone.
fn only_for(loaded: Option<&Loaded>, mut record: Record) -> Record {
    let maps = || loaded.iter().flat_map(|it| &it.maps);
    record.maps.retain(|name, (words, _)| maps().any(|it| it.name == *name && it.len() == *words));
    record
}
