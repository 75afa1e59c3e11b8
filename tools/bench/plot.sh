# shellcheck shell=bash
# Draws the sweep's latency and bandwidth against size.

# plot_panel REPORT TRANSPORT KIND prints gnuplot commands.
plot_panel() {
  jq -r --arg transport "$2" --arg kind "$3" '
    def bytes: split(" ") | (.[1] | tonumber) * {B: 1, KiB: 1024, MiB: 1048576}[.[2]];
    [.rows[] | select(.section == "sweep"
                      and (.["label"] | startswith($transport) and endswith($kind)))] as $rows
    | [["gdrpc", "UCX", "gRPC", "ceiling"] | to_entries[] | .value as $name
       | .points = [$rows[] | select(.columns[$name].median)
                    | "\(.["label"] | bytes) \(.columns[$name].median)"]
       | select(.points != [])]
    | select(. != [])
    | "set title \"\($transport): \($kind)\"",
      "plot " + (map("\"-\" with linespoints linestyle \(.key + 1) title \"\(.value)\"") | join(", ")),
      (.[] | .points[], "e")' "$1"
}

# plot REPORT SVG TRANSPORT...
plot() {
  local column
  {
    cat <<END
set terminal svg size $((460 * ($# - 2))),700 font "sans-serif,12" background "white" noenhanced
set multiplot layout 2,$(($# - 2))
set style line 1 linecolor "#d55e00" linewidth 2.5 pointtype 7 pointsize 0.6
set style line 2 linecolor "#0072b2" linewidth 1.5 pointtype 5 pointsize 0.5
set style line 3 linecolor "#009e73" linewidth 1.5 pointtype 9 pointsize 0.6
set style line 4 linecolor "#555555" linewidth 1.5 pointtype -1 dashtype 2
set grid linecolor "#bbbbbb"
set key top left Left reverse
set logscale xy
set xrange [48:45e6]
set xtics ("64 B" 64, "1 KiB" 2**10, "16 KiB" 2**14, "1 MiB" 2**20, "32 MiB" 2**25)
set ylabel "microseconds, median"
END
    for column in "${@:3}"; do plot_panel "$1" "$column" 'round trip'; done
    printf '%s\n' 'unset logscale y' 'set yrange [0:*]' 'set ylabel "GB/s, both directions added"'
    for column in "${@:3}"; do plot_panel "$1" "$column" bandwidth; done
    echo 'unset multiplot'
  } | gnuplot >"$2"
}
