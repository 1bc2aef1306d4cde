//! A sweep as SVG: throughput and latency against the number of clients.

use super::report::{Figures, Report, time};

const PANEL_WIDTH: f64 = 450.0;
/// The edges of a panel's axes.
const LEFT: f64 = 80.0;
const RIGHT: f64 = 420.0;
const TOP: f64 = 80.0;
const BOTTOM: f64 = 320.0;
/// Told apart with any common colour blindness.
const COLOURS: [&str; 3] = ["#0072b2", "#e69f00", "#cc79a7"];

/// Values with their labels, rising, and whether they are spaced by their logarithms.
struct Axis {
    ticks: Vec<(f64, String)>,
    logarithmic: bool,
}

impl Axis {
    /// From zero to `most` or beyond, in round steps.
    fn linear(most: f64) -> Self {
        let most = most.max(0.01);
        let power = 10f64.powf((most / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * power * 5.0 >= most);
        let step = step.unwrap_or(10.0) * power;
        let decimals = (-step.log10()).ceil().max(0.0) as usize;
        let values = (0..=(most / step).ceil() as u32).map(|n| f64::from(n) * step);
        let ticks = values.map(|value| (value, format!("{value:.decimals$}"))).collect();
        Self { ticks, logarithmic: false }
    }

    /// The powers of ten around two latencies.
    fn decades(least: f64, most: f64) -> Self {
        let [least, most] = [least, most].map(|micros| micros.max(0.1).log10().floor() as i32);
        let values = (least..=most + 1).map(|power| 10f64.powi(power));
        Self { ticks: values.map(|value| (value, time(value))).collect(), logarithmic: true }
    }

    /// Where `value` lies between `from` and `to`.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        let (first, last) = (scale(self.ticks[0].0), scale(self.ticks[self.ticks.len() - 1].0));
        let part = if last > first { (scale(value) - first) / (last - first) } else { 0.5 };
        from + part.clamp(0.0, 1.0) * (to - from)
    }
}

/// `words` are ours, never a user's, so they need no escapes.
fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}

type Curve = (&'static str, fn(&Figures) -> f64);

fn panel(points: &[&Figures], up: &Axis, curves: &[Curve]) -> String {
    let ticks = points.iter().map(|point| (point.clients as f64, point.clients.to_string()));
    let across = Axis { ticks: ticks.collect(), logarithmic: true };
    let (x, y) = (|value| across.place(value, LEFT, RIGHT), |value| up.place(value, BOTTOM, TOP));
    let mut parts = vec![text((LEFT + RIGHT) / 2.0, BOTTOM + 42.0, "middle", "black", "clients")];
    for (value, label) in &up.ticks {
        let y = y(*value);
        parts.push(format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="lightgray"/>"#));
        parts.push(text(LEFT - 10.0, y + 4.0, "end", "black", label));
    }
    for (value, label) in &across.ticks {
        parts.push(text(x(*value), BOTTOM + 20.0, "middle", "black", label));
    }
    for (n, ((name, value), colour)) in curves.iter().zip(COLOURS).enumerate() {
        parts.push(text(LEFT + 110.0 * n as f64, TOP - 16.0, "start", colour, name));
        let mut line = String::new();
        for point in points {
            let (x, y) = (x(point.clients as f64), y(value(point)));
            line += &format!("{x:.1},{y:.1} ");
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#));
        }
        let style = format!(r#"fill="none" stroke="{colour}" stroke-width="2""#);
        parts.push(format!(r#"<polyline points="{}" {style}/>"#, line.trim_end()));
    }
    parts.join("\n")
}

pub(super) fn svg(report: &Report) -> String {
    let mut points: Vec<_> = report.sweep.iter().map(|point| &point.figures).collect();
    points.sort_by_key(|point| point.clients);
    let speed: Curve = match report.workload.is_random() || report.workload.counts_files() {
        true => ("operations per second", |point| point.iops),
        false => ("MiB per second", Figures::mib_per_second),
    };
    let latencies: [Curve; 3] = [
        ("p50 latency", |point| point.latency_us.p50),
        ("p99 latency", |point| point.latency_us.p99),
        ("p99.9 latency", |point| point.latency_us.p999),
    ];
    let values = |curve: Curve| points.iter().map(move |point| curve.1(point));
    let most = |curve| values(curve).fold(0.0, f64::max);
    let least = values(latencies[0]).reduce(f64::min).unwrap_or(0.0);
    let left = panel(&points, &Axis::linear(most(speed)), &[speed]);
    let right = panel(&points, &Axis::decades(least, most(latencies[2])), &latencies);
    let (title, width) = (report.title(), 2.0 * PANEL_WIDTH);
    let heading = text(PANEL_WIDTH, 28.0, "middle", "black", &title);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 380" width="{width}"
 height="380" font-family="sans-serif" font-size="13">
<title>{title}</title>
<rect width="100%" height="100%" fill="white"/>
<g font-size="16">{heading}</g>
{left}
<g transform="translate({PANEL_WIDTH})">
{right}
</g>
</svg>
"#
    )
}
