//! Takes a disk's classifier from the supervisor.

use std::os::fd::OwnedFd;

use anyhow::Context as _;
use vblk_os::shm;
use vblk_router::Classifier;

use super::Worker;
use vblk_protocol::{Notice, Program};

fn open(
    program: &Program,
    mut handles: impl Iterator<Item = OwnedFd>,
) -> anyhow::Result<Classifier> {
    let mut next = |len| {
        let memory = shm::map(handles.next().context("a handle is missing")?)?;
        memory.get(0, len).context("its memory is too short")
    };
    let mut object = vec![0; program.len];
    next(program.len)?.read(0, &mut object);
    let classifier = Classifier::load(&object).map_err(anyhow::Error::msg)?;
    let maps =
        classifier.maps().iter().map(|map| Ok(next(map.words * size_of::<u64>())?.into_words()));
    let maps = maps.collect::<anyhow::Result<_>>()?;
    Ok(classifier.with_maps(maps))
}

impl Worker {
    pub(super) fn classify(
        &mut self,
        node: usize,
        serial: u64,
        program: Option<Program>,
        handles: impl Iterator<Item = OwnedFd>,
    ) -> anyhow::Result<()> {
        if self.classifiers.insert(node, serial) == Some(serial) {
            return Ok(());
        }
        let (router, mut result) = (&mut self.core.router, Ok(()));
        match program.map(|it| (!it.is_stopped).then(|| open(&it, handles))) {
            None => router.set_classifier(node, None),
            Some(Some(Ok(classifier))) => router.set_classifier(node, Some(classifier)),
            Some(failure) => {
                router.stop_classifier(node);
                if let Some(Err(error)) = failure {
                    result = Err(format!("its start: {error:#}"));
                }
            }
        }
        Ok(self.link.send(&Notice::Classified { node, serial, result }, &[])?)
    }
}
