"""What the operator reads, as typed values: API objects, the reports of pods, and the settings from the chart."""
