//! `plait find` and `plait du` against the GNU tools.

use std::fs;

use plait_harness::{Cluster, Cmd};

use crate::{assert_has, cluster, nobody, on_terminal, refused, root, shared};

const TREE: &str = r#"
    mkdir -p t/{a/{b/c,empty},Dir.d,closed/in,odd}; cd t
    for size in 0 1 512 513 1024 1025 70000 1048576 1048577; do head -c $size /dev/urandom >a/s$size.dat; done
    truncate -s 3G a/b/sparse; ln a/s70000.dat a/b/link; ln -s ../a Dir.d/up; ln -s gone dangling
    mkfifo fifo; touch closed/in/secret .hidden Dir.d/{x1,X2,'[x]'}; chmod 700 closed; chmod 4751 a/s1.dat
    chown nobody:1234 a/s512.dat
    for days in 1 2 3 40; do touch -d "$((days * 24 - 2)) hours ago" a/b/c/day$days; done
    touch -m -d '150 seconds ago' a/b/c/minutes
    touch odd/{$'line\nbreak',$'esc\e[2J',$'bad\xff\xfe','-dash','sp ace','back\slash',é}
    mkdir odd/$'dir\e]0;x\a'
    cd ..; ln -s t link"#;

/// Both tools print the same records, in any order, and agree whether they failed.
const SAME: &str = r#"
    while read -r words; do
        for tool in "$1" "plait $1"; do
            echo "$(eval "$tool $words" 2>/dev/null | tr '\0\n' '\n\1' | tr "$2" '\n' | sort | cat -v; echo "${PIPESTATUS[0]}")"
            echo ====
        done | csplit -sf "$0" --suppress-matched - /====/ '{*}'
        diff "$0"00 "$0"01 >&2 || { echo "they differ for: $1 $words" >&2; exit 1; }
        (($(wc -l <"$0"00) > 1)) || echo "$words"
    done <<<"$3""#;

/// Returns the lines for which both printed nothing.
#[track_caller]
fn compare(run: fn(&Cluster, &str) -> Cmd, cluster: &Cluster, tool: &str, lines: &str) -> String {
    let dir = plait_harness::scratch();
    fs::set_permissions(dir.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let script = SAME.replace("$0", &format!("{}/out", dir.path().display()));
    run(cluster, &format!("set +e; {script}")).args([tool, r"\1", lines]).ok()
}

#[test]
fn find_and_du_answer_as_the_gnu_tools_do() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, &format!("cd $OTHER; {TREE}")).ok();
    let finds = r"t/
        ./t//a t/a/s1.dat link link/ t/dangling $PWD/t/odd t/a/..
        t missing
        t -print0
        t -type f,l
        t ! -type d -name '*.dat'
        t -iname 'x?' -o -name '\[x]' -o -name '[!a-z]*'
        t -name '*[[:cntrl:]]*' -o -name 'bad??' -o -name '?'
        t -path '*/b/*' -not -path '*/c/*'
        t -name a -prune -o -type f -print
        t \( -name b -o -name odd \) -prune
        t -mindepth 2 -maxdepth 2
        t -maxdepth 0
        t -empty
        t -size 1 -o -size 3
        t -size -1k -o -size 2k
        t -size +1M
        t -size 1M -size +1024c
        t -links +1 -type f
        t -user nobody -gid 1234
        t ! -group root -o -perm -4000 -o -perm 700
        t -perm /111 -type f
        t -mtime 1
        t -mtime +1
        t -mtime -2 -name 'day*'
        t -atime +30 -ctime 0
        t -mmin 3
        t -mmin +2 -amin -1
        t -newer t/a/b/c/day2 -name 'day*'
        t -inum $(stat -c %i t/a/b/link)
        t -true -a ! -false -xdev";
    assert_eq!(compare(root, &cluster, "find", finds), "");
    let dus = "t
        -s t/
        -a t link t/fifo
        -0a t/odd
        -h -d 1 t
        -sm t/a
        -aB 512 t/a
        -b t/a/*.dat t/a/b/sparse t/dangling
        -ah --apparent-size t/a/*.dat
        -c t/a/b t/a t/a/s1.dat
        -sl t
        --inodes t
        -s t missing";
    // Which name of a linked file is met first is up to the order of the walk.
    let order_free = dus.lines().filter(|line| line.contains("-s") || line.contains(".dat"));
    assert_eq!(compare(root, &cluster, "du", &Vec::from_iter(order_free).join("\n")), "");
    root(&cluster, "rm t/a/b/link").ok();
    assert_eq!(compare(root, &cluster, "du", dus), "");

    assert_eq!(
        compare(nobody, &cluster, "find", "t\nt/closed\nt/closed/in\nt -name closed -prune"),
        "t/closed/in\n"
    );
    assert_eq!(compare(nobody, &cluster, "du", "-a t"), "");
    refused(nobody(&cluster, "plait find t"), "t/closed: permission denied");

    let lfs = "plait find t --mtime +30d --type=f; plait find t -mtime +100s -mtime -10m";
    assert_eq!(root(&cluster, lfs).ok(), "t/a/b/c/day40\nt/a/b/c/minutes\n");
    let mistakes = [
        ("-size 5x", "the units are"),
        ("-mtime", "needs a value"),
        ("-delete", "only prints"),
        ("-nmae x", "no such test"),
        (r"\( -empty", "never closed"),
        ("-name a b", "quote patterns"),
        ("-user no-such", "no user"),
        ("$(printf '! %.0s' {1..99}) -empty", "too deeply"),
        ("$(printf -- '-name a -o %.0s' {1..999}) -empty", "too long"),
    ];
    for (words, cause) in mistakes {
        refused(root(&cluster, &format!("plait find t {words}")), cause);
    }
    refused(root(&cluster, "plait du /"), "not on a Plait");
}

#[test]
fn odd_names_are_safe_on_a_terminal_and_in_json() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, TREE).ok();
    for line in
        ["find t/odd", "du -a t/odd", "project -r t/odd", "purge t/odd --older-than 0s --list"]
    {
        let shown = on_terminal(&cluster, &format!("plait {line}")).ok();
        assert_has(&shown, &[r"line\nbreak", r"esc\x1b[2J", r"bad\xff\xfe", r"back\\slash", "é"]);
        assert!(!shown.contains(['\x1b', '\x07', '\u{fffd}']), "{shown:?}");
    }
    let text = root(&cluster, "plait du -a --json t/odd").ok();
    let reports: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    assert!(
        !text.contains('\x1b')
            && reports.iter().any(|report| report["path"] == "t/odd/line\nbreak")
    );
    assert!(reports.iter().any(|report| report["path_hex"] == "742f6f64642f626164fffe"), "{text}");
    assert_eq!(reports.last().unwrap()["files"], 9);
}

#[test]
fn a_walk_of_many_pages_misses_nothing_and_sees_files_that_are_being_written() {
    let cluster = cluster().start();
    let deep = cluster.mount(1).join(vec!["d".repeat(250); 12].join("/"));
    for dir in (0..12).map(|n| deep.join(n.to_string())) {
        fs::create_dir_all(&dir).unwrap();
        (0..200).for_each(|n| fs::write(dir.join(n.to_string()), vec![1; n * 7]).unwrap());
    }
    let before = cluster.stats(0).get("mds_requests");
    assert_eq!(root(&cluster, "plait find . | wc -l").ok(), "2425\n");
    let requests = cluster.stats(0).get("mds_requests") - before;
    assert!((4..100).contains(&requests), "{requests} requests");
    assert_eq!(compare(root, &cluster, "find", ".\n. -size +2"), "");
    assert_eq!(compare(root, &cluster, "du", "."), "");
    // So slow that pages end within a directory: as its names are judged, and as its inodes are.
    let (dir, slow) = (deep.strip_prefix(cluster.mount(1)).unwrap().join("0"), "d".repeat(240));
    let (dir, slow) = (dir.display(), format!("! -path '*{slow}x*'"));
    let lines = format!("{dir} {slow}\n{dir} -size +0 {slow}");
    assert_eq!(compare(root, &cluster, "find", &lines), "");

    let growing = "exec 3>$OTHER/open; head -c 5000000 /dev/zero >&3
                   plait find . -size 5000000c; plait du -b open";
    assert_eq!(root(&cluster, growing).ok(), "./open\n5000000\topen\n");
}

#[test]
fn threads_that_share_a_walk_keep_its_order() {
    let cluster = cluster().start();
    let in_order = "mkdir wide; cd wide; touch a{1..2500}
        for n in {1..100}; do mkdir -p d$n/{empty,full}; touch d$n/full/{1..5} b$n; done
        for words in . '. -size -1' '. -name d*0 -prune -o -links 1 -print'; do
            (set -f; cmp <(find $words) <(plait find $words))
        done
        cmp <(du --inodes -a) <(plait du --inodes -a); plait du -s --inodes";
    assert_eq!(root(&cluster, in_order).ok(), "3401\t.\n");
}

#[test]
fn a_paused_walk_leaves_a_directory_that_is_closed_meanwhile() {
    let Some(cluster) = shared(cluster()) else { return };
    let deep = vec!["d".repeat(250); 15].join("/");
    // Several pages more than are read ahead.
    let script = r#"mkdir -p top/$1; (cd top/$1; touch {1..3000})
        { plait find top 2>&1 || :; } | { read; chmod 0 top/d*; cut -c-12,260-; } | tail -n 3000"#;
    let said = nobody(&cluster, script).arg(deep).ok();
    let (lines, last) = (said.lines().count(), said.lines().last().unwrap());
    assert!(lines < 2500, "{lines} lines");
    assert!(
        said.lines().any(|line| line.starts_with("plait: top/d") && line.contains("denied")),
        "{last}"
    );
}

#[test]
fn owners_are_those_of_the_callers_user_namespace() {
    let Some(cluster) = shared(cluster()) else { return };
    if !plait_harness::require(
        nobody(&cluster, "unshare -Ur true").output().status.success(),
        "user namespaces",
    ) {
        return;
    }
    root(&cluster, "mkdir d; touch d/{mine,roots,others}; chown nobody: d/mine; chown 1234 d/others; plait setquota -u nobody -I 77").ok();
    let inside = |line: &str| nobody(&cluster, r#"unshare -Ur bash -ec "$1""#).arg(line);
    for tests in ["-user root", "-group root", "-uid 65534", "-uid +0", "! -gid 0", "-uid 1234"] {
        let [ours, gnu] =
            ["plait find", "find"].map(|find| inside(&format!("{find} d {tests} | sort")).ok());
        assert_eq!(ours, gnu, "{tests}");
    }
    let own = &inside("plait quota --json").json()[0];
    let facts = (&own["name"], &own["files"]["used"], &own["files"]["hard_limit"]);
    assert_eq!(facts, (&"root".into(), &1.into(), &77.into()));
    refused(inside("plait quota -u 1234"), "no user 1234");
    refused(inside("plait quota -a"), "only root");
    let closed = "mkdir -m 0 closed; touch closed/f; plait find closed";
    assert_eq!(inside(closed).ok(), "closed\nclosed/f\n");
}
