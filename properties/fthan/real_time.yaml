# FTHAN with its frequencies over real time, for weekly and semester rhythms. The events need times.
model: FTHAN
frequency_axis: time
