//! Real programs, split over two mounts.

use std::fs;

use plait_harness::{Cluster, Cmd, require, require_tool, tool};

use crate::{NARROW_STRIPES, cluster, deadline, set_layout, source};

const MAKEFILE: &str = "\
# Half of the objects are built through each mount, from what the other mount made.
program: $(NEAR:%=%.o) $(FAR:%=%.o) main.o
\tcd $(OTHER) && ar rcs parts.a $(NEAR:%=%.o) $(FAR:%=%.o)
\tcc -o $@ main.o parts.a
%.c: %.in factor.h
\tcp $(OTHER)/$< $@.tmp && mv $(OTHER)/$@.tmp $(OTHER)/$@
$(FAR:%=%.o): %.o: %.c
\tcd $(OTHER) && cc -c $<
$(NEAR:%=%.o) main.o: %.o: %.c
\tcc -c $<
.SECONDARY:
";

#[test]
fn parallel_make() {
    if !(require_tool("make") && require_tool("cc")) {
        return;
    }
    let cluster = cluster().start();
    let mounts = cluster.mounts();
    let parts: Vec<_> = (1..=24).map(|n| format!("part{n}")).collect();
    let mut sum = String::new();
    for (n, part) in (1..).zip(&parts) {
        // Objects on both sides of the small-file limit.
        let table = format!("int {part}_table[{}] = {{{n}}};", n * 1500);
        let function = format!("int {part}(void) {{ return FACTOR * {part}_table[0]; }}");
        let text = format!("#include \"factor.h\"\n{table}\n{function}\n");
        fs::write(mounts[n % 2].join(format!("{part}.in")), text).unwrap();
        sum += &format!("int {part}(void); sum += {part}();\n");
    }
    let main = format!("int main(void) {{ int sum = 0; {sum} printf(\"%d\", sum); }}");
    fs::write(mounts[0].join("main.in"), format!("#include <stdio.h>\n{main}\n")).unwrap();
    let lists = format!("NEAR = {}\nFAR = {}\n", parts[..12].join(" "), parts[12..].join(" "));
    fs::write(mounts[1].join("Makefile"), lists + MAKEFILE).unwrap();

    for (factor, here, there) in [(2, &mounts[0], &mounts[1]), (3, &mounts[1], &mounts[0])] {
        let make = |dir| Cmd::new("make").dir(dir).env("OTHER", there).env_remove("MAKEFLAGS");
        fs::write(there.join("factor.h"), format!("#define FACTOR {factor}\n")).unwrap();
        assert_eq!(make(here).arg("-q").output().status.code(), Some(1), "a build is due");
        let build = make(here).arg("-j8").timeout(deadline()).output();
        // make warns of times in the future.
        assert!(build.status.success() && build.stderr.is_empty(), "{build}");
        assert_eq!(Cmd::new(there.join("program")).ok(), (300 * factor).to_string());
        make(there).arg("-q").ok();
    }
}

/// Open MPI's two implementations of MPI-IO. Its own locks nothing on a filesystem that it does
/// not know unless told to, and would keep a shared pointer in memory, all ranks being local.
const IMPLEMENTATIONS: [&str; 2] =
    ["--mca io romio321", "--mca io ompio --mca fs_ufs_lock_algorithm 3 --mca sharedfp lockedfile"];

/// Builds `programs/NAME.c` and runs it on four ranks, which work in the two mounts by turns.
fn mpi_job(cluster: &Cluster, compiler: &str, name: &str) {
    let program = cluster.scratch().join(name);
    let compile = Cmd::new(compiler).args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"]);
    let file = source(&format!("programs/{name}.c"));
    compile.arg(&program).arg(file).dir(cluster.scratch()).ok();
    for (n, implementation) in IMPLEMENTATIONS.iter().enumerate() {
        let dirs = cluster.mounts().into_iter().map(|mount| mount.join(n.to_string()));
        let dirs: Vec<_> = dirs.collect();
        fs::create_dir(&dirs[0]).unwrap();
        set_layout(cluster, &dirs[0], NARROW_STRIPES);
        let report = Cmd::new("mpirun")
            .args(["--allow-run-as-root", "--oversubscribe", "-n", "4", "--bind-to", "none"])
            .args(["--mca", "pml", "ob1", "--mca", "btl", "self,vader"])
            .args(["--mca", "oob_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "1"])
            .args(implementation.split(' '))
            .arg(&program)
            .args(dirs)
            .env("TMPDIR", cluster.scratch())
            .timeout(deadline())
            .ok();
        assert_eq!(report.matches("verified").count(), 4, "{implementation}: {report}");
    }
}

#[test]
fn mpi_io_in_atomic_mode_and_with_shared_pointers() {
    if require_tool("mpicc") && require_tool("mpirun") {
        mpi_job(&cluster().oss(3).start(), "mpicc", "mpi_modes");
    }
}

#[test]
fn parallel_hdf5() {
    let compiler = ["h5pcc.openmpi", "h5pcc"].into_iter().find(|name| tool(name).is_some());
    if require(compiler.is_some(), "libhdf5-openmpi-dev") && require_tool("mpirun") {
        mpi_job(&cluster().oss(3).start(), compiler.unwrap(), "hdf5_grid");
    }
}

#[test]
fn asynchronous_io() {
    if !require_tool("fio") {
        return;
    }
    let cluster = cluster().start();
    for (seed, writer, reader) in [(1, 0, 1), (2, 1, 0)] {
        for (mount, step) in [(writer, "--do_verify=1"), (reader, "--verify_only")] {
            Cmd::new("fio")
                .args(["--name=aio", "--ioengine=libaio", "--direct=1", "--iodepth=32"])
                .args(["--rw=randwrite", "--bs=12k", "--size=12M", "--verify_state_save=0"])
                // With the seed in the pattern, the first round's bytes cannot pass in the second.
                .args(["--verify=pattern", &format!("--verify_pattern=0x0{seed}%o"), step])
                .dir(cluster.mount(mount))
                .ok();
        }
    }
}
