"""From files to labelled, time-ordered records; splits; the traffic simulator."""
