package history

import (
	"fmt"
	"html"
	"slices"
	"strings"
	"time"

	"github.com/csi-fence/csi-fence/e2e/internal/writelog"
)

const (
	width, labelWidth, margin = 960, 150, 16
	laneHeight, barHeight     = 18, 12
	// A writer that is silent for longer than this is drawn with a gap.
	gap = time.Second

	ink, faint, faultColour, alarmColour = "#1f2328", "#d8dee4", "#6e7781", "#cf222e"
)

var writerColours = []string{"#0969da", "#54aeff"}

// Span is a stretch in which one pod wrote without pausing.
type Span struct {
	writelog.Writer
	From, Until time.Time
}

// SpansOf returns each pod's stretches, in the order that they began.
func SpansOf(log writelog.Log) []Span {
	var spans []Span
	open := map[writelog.Writer]int{}
	for _, entry := range log {
		if i, ok := open[entry.Writer]; ok && entry.Time().Sub(spans[i].Until) <= gap {
			spans[i].Until = entry.Time()
		} else {
			open[entry.Writer], spans = len(spans), append(spans, Span{entry.Writer, entry.Time(), entry.Time()})
		}
	}
	return spans
}

// Panel is one volume in a timeline.
type Panel struct {
	Title string
	Spans []Span
}

type canvas struct {
	strings.Builder
	from, until time.Time
	y           int
}

func (c *canvas) x(t time.Time) float64 {
	share := min(1, max(0, t.Sub(c.from).Seconds()/c.until.Sub(c.from).Seconds()))
	return labelWidth + share*(width-labelWidth-margin)
}

func (c *canvas) text(x float64, attributes, text string) {
	fmt.Fprintf(c, "<text x=\"%.0f\" y=\"%d\" %s>%s</text>\n", x, c.y+barHeight-2, attributes, html.EscapeString(text))
}

func (c *canvas) bar(from, until time.Time, colour string) {
	fmt.Fprintf(c, "<rect x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"%d\" fill=\"%s\"/>\n", c.x(from), c.y, max(2, c.x(until)-c.x(from)), barHeight, colour)
}

func (c *canvas) heading(title string) {
	c.y += laneHeight / 2
	c.text(margin, `font-weight="bold"`, title)
	c.y += laneHeight
}

func (c *canvas) lane(label string, draw func()) {
	c.text(labelWidth-8, `text-anchor="end"`, label)
	fmt.Fprintf(c, "<path d=\"M%d %dH%d\" stroke=\"%s\"/>\n", labelWidth, c.y+barHeight/2, width-margin, faint)
	draw()
	c.y += laneHeight
}

// Timeline draws the faults, and under them who wrote each volume on each node, as SVG.
func Timeline(from, until time.Time, nodes []string, faults []Fault, panels []Panel) string {
	c := &canvas{from: from, until: until}
	c.heading("Faults")
	var kinds []string
	for _, fault := range faults {
		kinds = append(kinds, fault.What)
	}
	slices.Sort(kinds)
	for _, kind := range slices.Compact(kinds) {
		c.lane(kind, func() {
			for _, fault := range faults {
				if fault.What == kind {
					c.bar(fault.From, fault.Until, faultColour)
				}
			}
		})
	}
	for _, panel := range panels {
		c.panel(panel, nodes)
	}
	c.y += laneHeight / 2
	step := (until.Sub(from) / 8).Truncate(5*time.Second) + 5*time.Second
	for at := time.Duration(0); at < until.Sub(from)-step/4; at += step {
		c.text(c.x(from.Add(at)), `text-anchor="middle" fill="`+faultColour+`"`, fmt.Sprintf("%.0f s", at.Seconds()))
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12" fill="%s">`+
		"\n<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n%s</svg>\n", width, c.y+laneHeight+margin/2, ink, c.String())
}

func (c *canvas) panel(panel Panel, nodes []string) {
	c.heading(panel.Title)
	var pods []writelog.Writer
	for _, span := range panel.Spans {
		if !slices.Contains(pods, span.Writer) {
			pods = append(pods, span.Writer)
		}
	}
	for _, node := range nodes {
		c.lane("writer on "+node, func() {
			for _, span := range panel.Spans {
				if span.Node == node {
					c.bar(span.From, span.Until, writerColours[slices.Index(pods, span.Writer)%len(writerColours)])
				}
			}
		})
	}
	c.lane("two writers", func() {
		for i, earlier := range panel.Spans {
			for _, later := range panel.Spans[i+1:] {
				if later.Writer != earlier.Writer && later.From.Before(earlier.Until) {
					c.bar(later.From, slices.MinFunc([]time.Time{earlier.Until, later.Until}, time.Time.Compare), alarmColour)
				}
			}
		}
	})
}
