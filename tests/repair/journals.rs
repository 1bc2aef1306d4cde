//! A journal that the engine has sealed has no unfinished end, so bad framing in it is damage.

use crate::engine::{contents, flip, store};
use crate::*;

#[test]
fn bad_framing_in_a_sealed_journal_stops_the_start_and_is_kept_as_evidence() {
    let cluster = cluster().oss(1).deadline(120).start();
    let [sealed, next] = ["db/0.jnl", "db/1.jnl"].map(|name| store(&cluster).join(name));
    // The engine drops a sealed journal soon. The link keeps it, as a stop at that moment would.
    let (kept, data) = (cluster.scratch().join("kept"), noise(0, 60_000));
    fs::hard_link(&sealed, &kept).unwrap();
    for n in (0..).take_while(|_| !next.exists()) {
        assert!(n < 5000, "no journal has been sealed");
        fs::write(cluster.mount(0).join(n.to_string()), &data).unwrap();
    }
    cluster.down();
    fs::rename(kept, &sealed).unwrap();
    let rest = fs::read(&sealed).unwrap().split_off(MIB);
    let batch_end = MIB + rest.windows(4).position(|part| part == b"FJL\x03").unwrap();

    flip(&sealed, batch_end, 2);
    let before = contents(&store(&cluster));
    assert_has(&cluster.up_command().fails(), "0.jnl is damaged at byte");
    assert!(before == contents(&store(&cluster)), "the refusal has altered the store");

    flip(&sealed, batch_end, 2);
    cluster.up();
    assert_holds(&cluster.mount(0).join("1000"), &data);
}
