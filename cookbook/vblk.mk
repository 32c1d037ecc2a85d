# vblk's cookbook/install replaces this file at each run. GNUmakefile includes it after Makefile.

# The initfs's drivers get the first pick of the devices, and no package can add to it: it is one
# file of the package `base`. So vblk is added to it in the finished image, if the config's name
# starts with "vblk".
ifneq ($(filter vblk%,$(CONFIG_NAME)),)
# vblk-rvvm links RVVM's library, which RVVM's own build makes only if it is asked to. With LTO, the
# cookbook's `strip` would empty it.
export USE_LIB_STATIC = 1
export USE_LTO = 0

all qemu-deps: $(BUILD)/vblk-initfs.tag

$(BUILD)/vblk-initfs.tag: $(BUILD)/harddrive.img
ifeq ($(FSTOOLS_IN_PODMAN),1)
	$(PODMAN_RUN) make $@
else
	$(HOST_CARGO) run --locked --manifest-path recipes/wip/vblk/source/lib/image/Cargo.toml \
		--target-dir build/vblk-image -- $<
	touch $@
endif
endif
